"""Builds the kernels without torch, and talks to the result through driver.cpp."""

import os
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from falkor_torch._native.recipe import CXX_FLAGS, SOURCE_ROOT
from tests.tools import require

HERE = Path(__file__).parent
SHIM = HERE / "cuda_shim"
WARNINGS = ["-std=c++17", "-Wall", "-Wextra", "-Werror"]
MEMORY_CHECKS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
RACE_CHECKS = ["-O1", "-fsanitize=thread"]
CPU_SOURCES = [
    source
    for folder in ("aes", "kernels/masking", "kernels/random")
    for source in (SOURCE_ROOT / folder).glob("*.cpp")
]
CUDA_SOURCES = [*SOURCE_ROOT.glob("kernels/cuda/*.cu"), SHIM / "runtime.cpp"]


def compile_driver(folder, sources, flags, compiler="g++", flags_of=None):
    command = [require(compiler), *CXX_FLAGS, *WARNINGS, f"-I{SOURCE_ROOT}", *flags]

    def compile_one(source):
        output = folder / f"{source.name}.o"
        own_flags = (flags_of or {}).get(source.name, [])
        subprocess.run([*command, *own_flags, "-x", "c++", "-c", source, "-o", output], check=True)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, [HERE / "driver.cpp", *sources]))
    subprocess.run([*command, *objects, "-pthread", "-o", folder / "driver"], check=True)
    return folder / "driver"


def build_cpu(folder):
    emulation = {"vaes512.cpp": ["-include", HERE / "emulate_vaes512.h"]}
    on_x86 = platform.machine() == "x86_64"
    return [compile_driver(folder, CPU_SOURCES, MEMORY_CHECKS, flags_of=on_x86 and emulation)]


def build_arm(folder):
    emulator = require("qemu-aarch64")
    driver = compile_driver(folder, CPU_SOURCES, ["-O2"], "aarch64-linux-gnu-g++")
    return [emulator, "-L", "/usr/aarch64-linux-gnu", driver]


def build_cuda(folder):
    return [compile_driver(folder, CUDA_SOURCES, ["-DCUDA_SHIM", f"-I{SHIM}", *MEMORY_CHECKS])]


def build_cuda_for_races(folder):
    driver = compile_driver(folder, CUDA_SOURCES, ["-DCUDA_SHIM", f"-I{SHIM}", *RACE_CHECKS])
    # ThreadSanitizer cannot cope with the address randomisation of recent kernels.
    return [require("setarch"), platform.machine(), "-R", driver]


class Driver:
    def __init__(self, command, **environment):
        options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **options, **environment},
        )

    def call(self, name, *arguments, returns=()):
        for argument in (name, *arguments):
            argument = argument.encode() if isinstance(argument, str) else argument
            if isinstance(argument, int):
                self.process.stdin.write(argument.to_bytes(8, "little"))
            else:
                data = argument.tobytes() if isinstance(argument, np.ndarray) else argument
                self.process.stdin.write(len(data).to_bytes(8, "little") + data)
        self.process.stdin.flush()
        return [np.frombuffer(self._read_blob(), dtype) for dtype in returns]

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0

    def _read_blob(self):
        size = self.process.stdout.read(8)
        assert len(size) == 8, "the driver died: see its stderr"
        return self.process.stdout.read(int.from_bytes(size, "little"))
