"""The native ops under `falkor_torch.schemes.field`. They run on the CPU, and fill an argument."""

from falkor_torch.ops.registry import define

lagrange = define(
    "field_lagrange(int prime, Tensor known, Tensor wanted, Tensor(a!) weights) -> ()"
)
combine = define("field_combine(int prime, Tensor weights, Tensor values, Tensor(a!) out) -> ()")
