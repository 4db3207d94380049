"""A model as safetensors files, which are read by range."""

import json
import os
from pathlib import Path

import torch

from falkor_torch.errors import ArgumentError, StoreError
from falkor_torch.storage.blobs import FileBlob
from falkor_torch.tensors.stored import StoredTensor

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def read_shards(path: str | os.PathLike[str]) -> dict[str, StoredTensor]:
    """Open a safetensors file, or a folder of them, and read no values yet."""
    tensors: dict[str, StoredTensor] = {}
    homes: dict[str, Path] = {}
    for shard in _shards_at(Path(path).expanduser()):
        for name, tensor in _read_shard(shard).items():
            if homes.setdefault(name, shard) != shard:
                raise ArgumentError(
                    f"{name!r} is in both {homes[name]} and {shard}; keep one model in a folder"
                )
            tensors[name] = tensor
    return tensors


def _shards_at(path: Path) -> list[Path]:
    """An index says which files count, since a folder may hold the model in a second form."""
    if not path.is_dir():
        return [path]
    indexes = _visible(path, "*.safetensors.index.json")
    if len(indexes) > 1:
        raise ArgumentError(f"{path} has the indexes of {len(indexes)} models; keep one")
    try:
        names = {name for each in indexes for name in _weight_map(each).values()}
        shards = sorted(path / name for name in names) or _visible(path, "*.safetensors")
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise ArgumentError(f"{indexes[0]} has no weight_map of files; mend or remove it") from None
    if not shards:
        raise ArgumentError(f"{path} has no .safetensors file; save the model there first")
    return shards


def _visible(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _weight_map(index: Path) -> dict[str, str]:
    return dict(json.loads(index.read_bytes())["weight_map"])


def _read_shard(path: Path) -> dict[str, StoredTensor]:
    import safetensors  # the kernels and the roles run without it

    try:
        blob = FileBlob.open(path)
        with safetensors.safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            forms = {name: (each.get_shape(), each.get_dtype()) for name, each in slices.items()}
    except StoreError as error:
        raise ArgumentError(str(error)) from None
    except (safetensors.SafetensorError, OSError) as error:
        raise ArgumentError(
            f"{path} is not a safetensors file ({error}); "
            "write one with safetensors.torch.save_file({name: tensor.contiguous().clone() "
            "for name, tensor in model.state_dict().items()}, path)"
        ) from None
    # The library has checked that the tensors follow the header with no gap.
    tensors, offset = {}, 8 + int.from_bytes(blob.read(0, 8), "little")
    for name, (shape, dtype) in forms.items():
        if dtype not in _DTYPES:
            raise ArgumentError(f"{name!r} in {path} has the dtype {dtype}; dequantize it first")
        tensors[name] = StoredTensor(blob, offset, tuple(shape), _DTYPES[dtype])
        offset += tensors[name].numel() * _DTYPES[dtype].itemsize
    return tensors
