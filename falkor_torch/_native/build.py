"""Compiles a recipe with `torch.utils.cpp_extension`."""

import json
import logging
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from falkor_torch._native import recipe as recipes
from falkor_torch._native.toolchain import build_environment, find_cuda_home
from falkor_torch.errors import BuildError

# From Turing on, with PTX for cards yet to come.
EVERY_GPU = ("-arch=all-major",)

# In a child process, since torch reads PATH and CUDA_HOME from the environment and then loads what
# it built. The user's own process keeps both as they were.
_CHILD = "import json, sys, torch.utils.cpp_extension as e; e.load(**json.loads(sys.argv[1]))"


def build(recipe: recipes.Recipe, target: Path, gpu_flags: Sequence[str] = ()) -> None:
    """Compile into a fresh folder and rename, so that `target` is whole or absent.

    Without `gpu_flags`, torch compiles for TORCH_CUDA_ARCH_LIST or else for the GPUs that it sees.
    """
    environment = build_environment()
    with tempfile.TemporaryDirectory(prefix=f"{target.name}.build-", dir=target.parent) as folder:
        link_flags = ["-fopenmp"]
        if recipe is recipes.CUDA:
            home = find_cuda_home()
            environment["CUDA_HOME"] = str(home)
            for runtime in sorted(home.glob("lib/libcudart.so.*"))[:1]:  # PyPI's has no plain name
                Path(folder, "libcudart.so").symlink_to(runtime)
            link_flags = [shlex.quote(f"-L{folder}")]
        arguments = {
            "name": "falkor",
            "sources": [str(path) for path in recipe.sources()],
            "extra_include_paths": [str(recipes.SOURCE_ROOT)],
            "extra_cflags": recipes.CXX_FLAGS,
            "extra_cuda_cflags": [*recipes.NVCC_FLAGS, *gpu_flags],
            "extra_ldflags": link_flags,
            "build_directory": folder,
            "is_python_module": False,
        }
        child = subprocess.run(
            [sys.executable, "-c", _CHILD, json.dumps(arguments)],
            env=environment,
            cwd=folder,
            capture_output=True,
            errors="replace",
            check=False,
        )
        if child.returncode != 0:
            raise BuildError(
                f"Compiling the {recipe.device.upper()} kernels failed. They need GCC 11 or later "
                f"and, for CUDA, an nvcc that matches torch. The compiler said:\n{child.stderr}"
            )
        Path(folder, "falkor.so").rename(target)


def build_ahead(package: Path) -> None:
    """Compile into a wheel's copy of the package, for machines that have no compiler."""
    folder = package.absolute() / recipes.PREBUILT_FOLDER.relative_to(recipes.PACKAGE)
    shutil.rmtree(folder, ignore_errors=True)  # of an earlier wheel
    folder.mkdir(parents=True)
    build(recipes.CPU, folder / f"{recipes.CPU.name()}.so")
    try:
        find_cuda_home()
    except BuildError as reason:
        logging.getLogger("falkor_torch").warning("Building for the CPU alone: %s", reason)
        return
    gpu_flags = () if os.environ.get("TORCH_CUDA_ARCH_LIST") else EVERY_GPU
    build(recipes.CUDA, folder / f"{recipes.CUDA.name()}.so", gpu_flags)
