"""Declares ops at import, and loads a device's library when one is first called on it.

Each op starts with a catch-all kernel that loads the library, whose own kernels then outrank it.
So `torch.ops.falkor` and `torch.compile` work before anything is compiled, and later calls pay
nothing for it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from falkor_torch import _native
from falkor_torch.errors import ArgumentError

Device: TypeAlias = torch.device | str

_library = torch.library.Library("falkor", "FRAGMENT")
_RECIPES = {"CPU": _native.CPU, "CUDA": _native.CUDA}


def define(schema: str, fake: Callable[..., object] | None = None) -> Callable[..., Any]:
    """Declare an op, and return a way to call it that raises our own errors."""
    name = _library.define(schema)
    op = getattr(torch.ops.falkor, name).default

    def load_and_retry(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> object:
        backend = keys.highestPriorityTypeId().name
        if backend not in _RECIPES:
            raise ArgumentError(f"{name} takes dense CPU or CUDA tensors, not {backend} ones")
        _native.load(_RECIPES[backend])
        if not op.has_kernel_for_dispatch_key(keys.highestPriorityTypeId()):
            raise ArgumentError(f"{name} has no {backend} kernel")
        return op.redispatch(keys, *args, **kwargs)

    _library.impl(name, load_and_retry, "CompositeExplicitAutograd", with_keyset=True)
    for view in ("Conjugate", "Negative"):
        _library.impl(name, partial(_call_on_plain_tensors, op), view)
    if fake is not None:
        torch.library.register_fake(op, fake, lib=_library)
    return _with_our_errors(op)


def _call_on_plain_tensors(op: torch._ops.OpOverload, *args: object, **kwargs: object) -> object:
    """Stand in for torch's handling of lazy views, which aborts if an op returns no `out`."""

    def plain(parameter: torch.Argument, value: object) -> object:
        if isinstance(value, list):
            return [plain(parameter, each) for each in value]
        if not (isinstance(value, Tensor) and (value.is_conj() or value.is_neg())):
            return value
        if parameter.alias_info and parameter.alias_info.is_write:
            raise ArgumentError(
                f"{parameter.name} is a conjugate or negative view, whose memory does not hold its "
                "values; pass a plain tensor, such as from .resolve_conj().resolve_neg()"
            )
        if type(value).__torch_dispatch__ is Tensor.__torch_dispatch__:  # unlike a fake tensor
            check_storage(value)
        return value.resolve_conj().resolve_neg()

    return op(*map(plain, op._schema.arguments, args), **kwargs)


def first_freed(tensors: Sequence[Tensor]) -> int | None:
    """Return the index of the first tensor whose storage is too small for it, as FSDP leaves it."""
    index: int | None = call_cpu_library("first_freed", tensors)
    return index


def check_storage(tensor: Tensor) -> None:
    """Refuse a freed tensor before torch's own ops read it. Ours check for themselves."""
    if first_freed([tensor]) is not None:
        raise ArgumentError(
            "a tensor's storage has been freed or is too small for its shape; allocate it first"
        )


def call_cpu_library(name: str, *args: object) -> Any:  # noqa: ANN401
    """Call an op that the CPU library declares itself, since no device dispatches to it."""
    _native.load(_native.CPU)
    return _with_our_errors(getattr(torch.ops.falkor, name))(*args)


def _with_our_errors(op: Callable[..., object]) -> Callable[..., Any]:
    def call(*args: object, **kwargs: object) -> object:
        try:
            return op(*args, **kwargs)
        except ValueError as error:
            raise ArgumentError(str(error)) from None

    return call


def aes_backends() -> tuple[str, list[str]]:
    """Return the CPU's AES back end in use, and all that it can run, fastest first."""
    in_use, usable = call_cpu_library("aes_backends")
    return in_use, usable


def checked_device(device: Device) -> torch.device:
    """Return `device`, if the kernels can run on it."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device must be 'cpu' or 'cuda': {error}") from None
    if device.type not in {"cpu", "cuda"}:
        raise ArgumentError(f"device must be 'cpu' or 'cuda', not '{device}'")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ArgumentError(
            f"device '{device}' does not exist: torch sees {torch.cuda.device_count()} GPUs"
        )
    return device
