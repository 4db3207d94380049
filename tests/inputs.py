"""Inputs that the CPU and GPU tests share."""

import numpy as np
import torch

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, torch.complex128]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.bool]
INTEGERS += [torch.uint64, torch.uint32, torch.uint16, torch.uint8]


def random_rows(rng, rows, width):
    return rng.integers(0, 256, (rows, width), np.uint8)


def random_streams(rng, count):
    return random_rows(rng, count, 32), random_rows(rng, count, 16)


def carrying_streams(rng, gaps):
    """Counters that carry out of just their low 1, 2, ... 16 bytes after each of `gaps` blocks."""
    counters = [
        (((int.from_bytes(rng.bytes(16)) | 1) << bits) - gap) % 2**128
        for bits in range(8, 129, 8)
        for gap in gaps
    ]
    ivs = np.array([list(counter.to_bytes(16)) for counter in counters], np.uint8)
    return random_rows(rng, len(ivs), 32), ivs


def tensors(arrays):
    return [torch.from_numpy(array) for array in arrays]


def every_dtype(shape=(3, 5)):
    update = {str(d): torch.randint(0, 100, shape).to(d) for d in INTEGERS}
    update["torch.bool"] = torch.rand(shape) < 0.5
    for dtype in FLOATS:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        update[str(dtype)] = torch.randn(shape, dtype=wide).to(dtype)
    return update


def every_memory_format():
    return {
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "transposed": torch.randn(300, 70).t(),
        "stepped": torch.arange(40)[1::3],
        "expanded": torch.randn(1, 4).half().expand(3, 4),
        "offset": torch.randn(9)[1:],
        "conjugate": torch.randn(4, dtype=torch.complex64).conj(),
        "negative": torch.randn(4, dtype=torch.complex64).conj().imag,
        "parameter": torch.nn.Parameter(torch.randn(3, 2).t()),
        "empty": torch.zeros(0, 3),
        "empty_bytes": torch.zeros(2, 0, dtype=torch.uint8),
        "scalar": torch.tensor(2.5),
        "complex_scalar": torch.tensor(2.5 - 1j),
    }


def raw_bytes(tensor):
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def _spread(like, low, high):
    return torch.linspace(low, high, like.numel(), device="cpu").view(like.shape).to(like)


# Each takes a float matrix that gives the shape, dtype and device, and a generator.
RANDOM_OPS = {
    "random_": lambda x, g: x.random_(generator=g),
    "random_.to": lambda x, g: x.random_(100, generator=g),
    "random_.from": lambda x, g: x.random_(-5, None, generator=g),
    "uniform_": lambda x, g: x.uniform_(-1, 3, generator=g),
    "normal_": lambda x, g: x.normal_(1, 2, generator=g),
    "log_normal_": lambda x, g: x.log_normal_(0, 1, generator=g),
    "cauchy_": lambda x, g: x.cauchy_(generator=g),
    "exponential_": lambda x, g: x.exponential_(2, generator=g),
    "geometric_": lambda x, g: x.geometric_(0.1, generator=g),
    "bernoulli_.float": lambda x, g: x.bernoulli_(0.3, generator=g),
    "bernoulli_.Tensor": lambda x, g: x.bernoulli_(_spread(x, 0, 1), generator=g),
    "bernoulli": lambda x, g: torch.bernoulli(_spread(x, 0, 1), generator=g),
    "normal.Tensor_float": lambda x, g: torch.normal(_spread(x, -1, 1), 2.0, generator=g),
    "normal.float_Tensor": lambda x, g: torch.normal(1.0, _spread(x, 0, 2), generator=g),
    "normal.Tensor_Tensor": lambda x, g: torch.normal(*[_spread(x, 0, 2)] * 2, generator=g),
    "poisson": lambda x, g: torch.poisson(_spread(x, 0, 40), g),
    "binomial": lambda x, g: torch.binomial(torch.full_like(x, 90), _spread(x, 0, 1), g),
    "_standard_gamma": lambda x, g: torch._standard_gamma(_spread(x, 0.1, 4), g),
    "_sample_dirichlet": lambda x, g: torch._sample_dirichlet(_spread(x, 0.1, 4), g),
    "multinomial": lambda x, g: torch.multinomial(_spread(x, 1, 2), 3, generator=g),
    "multinomial.replacing": lambda x, g: torch.multinomial(
        _spread(x, 0, 2) + 1, 9, True, generator=g
    ),
    "randperm": lambda x, g: torch.randperm(x.numel(), generator=g, device=x.device),
    "rand_like": lambda x, g: torch.rand_like(x, generator=g),
    "randint_like": lambda x, g: torch.randint_like(x, 3, 50, generator=g),
    "rrelu": lambda x, g: torch.rrelu(_spread(x, -2, 1), training=True, generator=g),
    "_fused_dropout": lambda x, g: torch._fused_dropout(_spread(x, 1, 2), 0.5, g)[0],
}


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def shrunk(tensor):
    tensor.untyped_storage().resize_(tensor.untyped_storage().nbytes() - 1)
    return tensor


DAMAGES = [freed, shrunk]
