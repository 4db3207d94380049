"""Flower's arrays as tensors, and back."""

import io
import warnings
from collections.abc import Mapping

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from torch import Tensor

from falkor_torch.encoding import Layout, StateDict
from falkor_torch.errors import EncodingError, ProtocolError

# numpy has no such type. Flower stores that of ml_dtypes under this name, as opaque pairs of bytes.
_BFLOAT16 = "bfloat16"


def to_record(state_dict: StateDict) -> ArrayRecord:
    """Do what `ArrayRecord(state_dict)` does, for bfloat16 too."""
    return ArrayRecord({name: to_array(tensor) for name, tensor in state_dict.items()})


def to_state_dict(record: ArrayRecord) -> dict[str, Tensor]:
    """Do what `record.to_torch_state_dict()` does, for bfloat16 too."""
    return {name: view(name, array).clone() for name, array in record.items()}


def to_array(tensor: Tensor) -> Array:
    """Serialise one tensor."""
    if tensor.dtype != torch.bfloat16:
        return Array(tensor)
    array = Array(tensor.detach().cpu().view(torch.int16).numpy().view("V2"))
    array.dtype = _BFLOAT16
    return array


def view(name: str, array: Array) -> Tensor:
    """Return an array's numbers where they lie, as `Array.numpy` cannot. They must not change."""
    stream = io.BytesIO(array.data)
    try:
        np.lib.format.read_magic(stream)
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
        numbers = np.frombuffer(array.data, dtype, offset=stream.tell())
        numbers = numbers.reshape(shape, order="F" if fortran else "C")
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of being read-only
            if array.dtype == _BFLOAT16 and dtype == "V2":  # the label alone may be a lie
                return torch.from_numpy(numbers.view(np.int16)).view(torch.bfloat16)
            return torch.from_numpy(numbers)
    except (TypeError, ValueError) as error:
        raise EncodingError(f"{name!r} is not an array of numbers: {error}") from None


def template_of(record: ArrayRecord) -> dict[str, Tensor]:
    """Return tensors with a record's shapes and dtypes, and no values."""
    template = {}
    for name, array in record.items():
        if not isinstance(dtype := vars(torch).get(array.dtype), torch.dtype):
            raise EncodingError(f"{name!r} has dtype {array.dtype}, which cannot be averaged")
        template[name] = torch.empty(array.shape, dtype=dtype, device="meta")
    return template


def is_float(dtype: torch.dtype) -> bool:
    """Tell whether a dtype is real or complex floating point."""
    return dtype.is_floating_point or dtype.is_complex


def widened(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which clients send. A narrow float has too little range."""
    if not is_float(dtype) or dtype.to_real().itemsize >= torch.float32.itemsize:
        return dtype
    return torch.complex64 if dtype.is_complex else torch.float32


def views(record: Mapping[str, Array]) -> dict[str, Tensor]:
    """Return a `view` of each array."""
    return {name: view(name, array) for name, array in record.items()}


def cast_for(layout: Layout, given: StateDict) -> dict[str, Tensor]:
    """Return tensors with the floats as the job has them."""
    tensors = dict(given)
    for name, _, dtype in layout.entries:  # numpy code widens its floats at the least excuse
        if name in tensors and torch.can_cast(tensors[name].dtype, dtype) and is_float(dtype):
            tensors[name] = tensors[name].to(dtype)
    return tensors


def narrowed(mean: StateDict, template: StateDict) -> dict[str, Tensor]:
    """Return a mean in the model's own dtypes."""
    tensors = {name: tensor.to(template[name].dtype) for name, tensor in mean.items()}
    for name, tensor in tensors.items():
        if tensor is not mean[name] and not tensor.isfinite().all():
            raise ProtocolError(
                f"the mean of {name!r} is beyond {tensor.dtype}; give initial_arrays as float32"
            )
    return tensors


def for_numpy(record: ArrayRecord) -> ArrayRecord:
    """Widen bfloat16, on which Flower's strategies cannot compute."""
    if all(array.dtype != _BFLOAT16 for array in record.values()):
        return record
    return ArrayRecord(
        {
            name: Array(view(name, array).float()) if array.dtype == _BFLOAT16 else array
            for name, array in record.items()
        }
    )
