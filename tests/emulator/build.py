"""Compiles the runtime and the translated kernels, and caches each by what went into it."""

import hashlib
import os
import platform
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from falkor_torch import _native
from tests.emulator import ptx
from tests.tools import cuobjdump, python, require, require_cuda_home, run, unavailable

HERE = Path(__file__).parent
RUNTIME = HERE / "runtime"
FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", f"-I{RUNTIME}"]


def require_tools():
    if platform.machine() != "x86_64":
        unavailable("it needs an x86-64 CPU")
    require("g++")
    require_cuda_home()
    cuobjdump("--version")
    if not torch.version.cuda.startswith("13."):  # other versions' functions have other signatures
        unavailable("it needs a CUDA 13 build of torch")


def runtime():
    """Return the library to preload."""

    def compile_to(target):
        headers = ["-isystem", require_cuda_home() / "include"]
        options = [*FLAGS, "-Wall", "-Wextra", "-Werror", "-Wl,-soname,libcuda.so.1", *headers]
        run("g++", *options, *sorted(RUNTIME.glob("*.cpp")), "-o", target)

    return cached("runtime", [torch.version.cuda, *contents("runtime/*")], compile_to)


def kernels():
    """Return a host library for each CUDA source. Only for a process on the emulator."""
    library = _native.locate(_native.CUDA)
    if not library.exists():  # in a child, so that this process still loads it at first use
        python("-c", "from falkor_torch import _native; _native.load(_native.CUDA)")
    modules = re.findall(r"^\.version.*?(?=^Fatbin |\Z)", cuobjdump("-ptx", library), re.M | re.S)
    assert modules, f"{library} holds no PTX"
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(translated, sorted(modules, key=len, reverse=True)))


def translated(module):
    def compile_to(target):
        source = target.with_suffix(".cpp")
        source.write_text(ptx.translate(module))
        # Points-to analysis takes minutes on functions this long.
        run("g++", *FLAGS, "-ffp-contract=off", "-fno-tree-pta", "-w", source, "-o", target)

    return cached("kernels", [module, *contents("ptx/*.py"), *contents("runtime/*.h")], compile_to)


def contents(pattern):
    return [path.read_bytes() for path in sorted(HERE.glob(pattern))]


def cached(name, inputs, compile_to):
    digest = hashlib.sha256(repr([inputs, contents("build.py")]).encode()).hexdigest()[:16]
    path = _native.locate(_native.CPU).with_name(f"emulator_{name}_{digest}.so")
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            compile_to(Path(folder, path.name))
            Path(folder, path.name).rename(path)  # so that it is whole or absent
    return path
