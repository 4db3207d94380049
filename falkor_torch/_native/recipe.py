"""What goes into each native library. The build at first use and `setup.py` both follow it."""

import hashlib
import platform
from dataclasses import dataclass
from pathlib import Path

import torch

PACKAGE = Path(__file__).resolve().parents[1]

# A wheel holds the sources inside the package, and a checkout beside it.
SOURCE_ROOT = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"
PREBUILT_FOLDER = PACKAGE / "_native" / "prebuilt"

# No -std=, since torch picks its own. No -march=, since caches and images move between CPUs.
# Fused multiply-adds would make words and samples differ from one device to the next.
CXX_FLAGS = (
    "-O3",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    "-Wno-psabi",
    "-fopenmp",
    "-fno-math-errno",  # these two let loops vectorise, and change no result
    "-fno-trapping-math",
)
NVCC_FLAGS = ("-O3", "-fmad=false")


@dataclass(frozen=True)
class Recipe:
    """One shared library."""

    device: str
    patterns: tuple[str, ...]

    def sources(self) -> list[Path]:
        """List the files to compile, the slowest first."""
        return [path for pattern in self.patterns for path in sorted(SOURCE_ROOT.glob(pattern))]

    def name(self) -> str:
        """Name the library after all that it depends on, wherever it is built."""
        inputs: list[object] = [self, CXX_FLAGS, NVCC_FLAGS, platform.machine()]
        inputs += [str(torch.__version__), torch.version.git_version, torch.version.cuda]
        for path in sorted(SOURCE_ROOT.rglob("*")):
            if path.suffix in {".h", ".cpp", ".cuh", ".cu"}:
                inputs += [path.relative_to(SOURCE_ROOT).as_posix(), path.read_bytes()]
        return f"falkor_{self.device}_{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"


CPU = Recipe("cpu", ("ops/random/*.cpp", "ops/cpu_*.cpp", "kernels/**/*.cpp", "aes/*.cpp"))
CUDA = Recipe("cuda", ("ops/cuda_*.cpp", "kernels/cuda/*.cu"))
