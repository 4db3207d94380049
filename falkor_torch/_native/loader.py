"""Loads each library once: from the wheel if it was built ahead of time, or else from the cache."""

import fcntl
import hashlib
import logging
import os
import shutil
import threading
from pathlib import Path

import torch

from falkor_torch._native.build import build
from falkor_torch._native.recipe import CUDA, PREBUILT_FOLDER, Recipe
from falkor_torch.errors import BuildError

_log = logging.getLogger("falkor_torch")
_lock = threading.Lock()
_loaded: dict[Recipe, Path] = {}


def load(recipe: Recipe) -> Path:
    """Register the library's kernels with torch, compiling it first if need be."""
    with _lock:
        if recipe not in _loaded:
            path = locate(recipe)
            try:
                if not path.exists():
                    _build_once(recipe, path)
                torch.ops.load_library(str(path))
            except OSError as error:
                raise BuildError(
                    f"Cannot build or load {path}: {error.__cause__ or error}. Delete the file if "
                    "it exists, or set TORCH_EXTENSIONS_DIR to a folder that you can write."
                ) from error
            _loaded[recipe] = path
        return _loaded[recipe]


def locate(recipe: Recipe) -> Path:
    """Return where the library is, or where it will be once it is built."""
    name = recipe.name()
    if (prebuilt := PREBUILT_FOLDER / f"{name}.so").exists():
        return prebuilt
    if recipe is CUDA:  # machines with different cards may share a cache
        cards = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
        wanted = os.environ.get("TORCH_CUDA_ARCH_LIST"), sorted(cards)
        name += "_" + hashlib.sha256(repr(wanted).encode()).hexdigest()[:8]
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or user_cache).absolute()
    return cache / "falkor_torch" / f"{name}.so"


def _build_once(recipe: Recipe, path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The system releases an flock when its holder dies, so a killed build blocks nobody.
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists():
            return
        for abandoned in path.parent.glob(f"{path.name}.build-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        _log.warning(
            "falkor_torch: compiling the %s kernels for torch %s (once, about a minute)",
            recipe.device.upper(),
            torch.__version__,
        )
        build(recipe, path)
