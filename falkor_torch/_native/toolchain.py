"""Finds the compilers, and says how to get any that is missing."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from falkor_torch.errors import BuildError


def find_cuda_home() -> Path:
    """Return the CUDA toolkit to compile with."""
    if torch.version.cuda is None:
        raise BuildError(f"torch {torch.__version__} has no CUDA support. Install a CUDA build.")
    for home in _toolkit_candidates(torch.version.cuda.partition(".")[0]):
        if (home / "bin" / "nvcc").exists() and any(home.glob("include/cuda_runtime.h")):
            return home
    raise BuildError(
        "The CUDA kernels need nvcc, and no CUDA toolkit was found. Install falkor_torch with its "
        f"'cuda' extra, or set CUDA_HOME to a CUDA {torch.version.cuda} toolkit."
    )


def _toolkit_candidates(major_version: str) -> Iterator[Path]:
    if chosen := os.environ.get("CUDA_HOME"):
        yield Path(chosen)
    yield from (Path(folder, "nvidia", f"cu{major_version}") for folder in sys.path)
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parents[1]
    yield Path("/usr/local/cuda")


def build_environment() -> dict[str, str]:
    """Return the environment in which a child process finds torch, ninja and a C++ compiler."""
    path = os.environ.get("PATH", os.defpath)
    if importlib.util.find_spec("ninja"):  # an unactivated venv hides its program
        path = importlib.import_module("ninja").BIN_DIR + os.pathsep + path
    if not shutil.which("ninja", path=path):
        raise BuildError("Compiling the kernels needs ninja. Run: pip install ninja")
    compiler = os.environ.get("CXX", "c++").split(" ")[0]
    if not shutil.which(compiler, path=path):
        raise BuildError(
            f"The kernels are compiled at first use, but the C++ compiler {compiler!r} was not "
            "found. Install one (apt install g++), or build a wheel ahead of time beside the same "
            "torch: pip wheel --no-build-isolation --no-deps ."
        )
    python_path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    return {**os.environ, "PATH": path, "PYTHONPATH": python_path}
