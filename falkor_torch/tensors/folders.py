"""A model as safetensors files, which are read by range."""

import json
import os
import re
from pathlib import Path

import torch

from falkor_torch.errors import EncodingError, StoreError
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


_ONE_OF_MANY = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")
_WHOLE_MODELS = {f"{stem}.safetensors" for stem in ("model", "adapter_model", "consolidated")}


def read_shards(path: str | os.PathLike[str]) -> dict[str, StoredTensor]:
    """Open a safetensors file, or a folder with those of one model, and read no values yet."""
    path = Path(path).expanduser()
    listed = _weight_map(path) if path.is_dir() else {}
    shards = sorted({path / name for name in listed.values()}) or _shards_at(path)
    tensors: dict[str, StoredTensor] = {}
    homes: dict[str, Path] = {}
    for shard in shards:
        for name, tensor in _read_shard(shard).items():
            if homes.setdefault(name, shard) != shard:
                raise EncodingError(
                    f"{name!r} is in both {homes[name]} and {shard}; keep one model in a folder"
                )
            tensors[name] = tensor
    if missing := sorted(listed.keys() - tensors.keys()):
        raise EncodingError(
            f"the index in {path} lists {missing[0]!r}, which no shard has; save the model again"
        )
    return tensors


def _weight_map(folder: Path) -> dict[str, str]:
    """An index says which files count, since a folder may hold the model in a second form."""
    indexes = _visible(folder, "model.safetensors.index.json")
    indexes = indexes or _visible(folder, "*.safetensors.index.json")
    if not indexes:
        return {}
    try:
        listed = dict(json.loads(indexes[0].read_bytes())["weight_map"])
        files = {folder / name for name in listed.values()}
    except (OSError, ValueError, LookupError, TypeError):
        raise EncodingError(f"{indexes[0]} has no weight_map of files; mend or remove it") from None
    unsharded = folder / indexes[0].name.removesuffix(".index.json")
    if rivals := indexes[1:] + [unsharded] * (unsharded.exists() and unsharded not in files):
        raise _two_models(indexes[0], rivals[0])
    return listed


def _shards_at(path: Path) -> list[Path]:
    """With no index, the files' names tell whether they are all of one model."""
    shards = _visible(path, "*.safetensors") if path.is_dir() else [path]
    if not shards:
        raise EncodingError(f"{path} has no .safetensors file; save the model there first")
    for shard in shards if path.is_dir() else ():
        if found := _ONE_OF_MANY.fullmatch(shard.name):
            family = [each for each in shards if _family_of(each) == _family_of(shard)]
            if len(family) < int(found[3]):
                raise EncodingError(
                    f"{path} has only {len(family)} of the {int(found[3])} shards that "
                    f"{shard.name} is one of; fetch the rest"
                )
        else:
            family = [shard] if shard.name in _WHOLE_MODELS else shards
        if others := [each for each in shards if each not in family]:
            raise _two_models(shard, others[0])
        if found:
            break
    return shards


def _family_of(shard: Path) -> tuple[str, ...] | None:
    found = _ONE_OF_MANY.fullmatch(shard.name)
    return found.group(1, 3) if found else None


def _two_models(one: Path, other: Path) -> EncodingError:
    return EncodingError(
        f"{one} and {other.name} seem to be of two models; keep just one in the folder"
    )


def _visible(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _read_shard(path: Path) -> dict[str, StoredTensor]:
    import safetensors  # the kernels and the roles run without it

    try:
        blob = FileBlob.open(path)
        with safetensors.safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            forms = {name: (each.get_shape(), each.get_dtype()) for name, each in slices.items()}
    except StoreError as error:
        raise EncodingError(f"{str(error).partition(';')[0]}; check the path") from None
    except (safetensors.SafetensorError, OSError) as error:
        raise EncodingError(
            f"{path} is not a safetensors file ({error}); if it is cut short or a Git LFS "
            "pointer, fetch it again, or else write one with safetensors.torch.save_file({name: "
            "tensor.contiguous().clone() for name, tensor in model.state_dict().items()}, path)"
        ) from None
    # The library has checked that the tensors follow the header with no gap.
    tensors, offset = {}, 8 + int.from_bytes(blob.read(0, 8), "little")
    for name, (shape, dtype) in forms.items():
        if dtype not in _DTYPES:
            raise EncodingError(f"{name!r} in {path} has the dtype {dtype}; dequantize it first")
        tensors[name] = StoredTensor(blob, offset, tuple(shape), _DTYPES[dtype])
        offset += tensors[name].numel() * _DTYPES[dtype].itemsize
    return tensors
