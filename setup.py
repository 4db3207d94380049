"""Puts the C++ sources in the wheel and, where torch is at hand, the compiled libraries too."""

import sys
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


class BuildAhead(build_ext):  # type: ignore[misc]
    """Compiles what would otherwise be compiled at first use."""

    def run(self) -> None:
        """Build the libraries into the wheel."""
        if self.editable_mode:  # its sources go on changing
            return
        sys.path.insert(0, str(Path(__file__).parent))
        from falkor_torch._native.build import build_ahead

        build_ahead(Path(self.build_lib, "falkor_torch"))

    def get_outputs(self) -> list[str]:
        """List no Python modules, as torch loads the libraries by path."""
        return []

    def get_output_mapping(self) -> dict[str, str]:
        """Map no Python modules either."""
        return {}


source_folders = [path for path in Path("csrc").glob("**") if path.is_dir()]

setup(
    packages=[
        *find_packages(include=["falkor_torch*"], exclude=["*.torchcsprng"]),
        "torchcsprng",
        *(".".join(("falkor_torch", *folder.parts)) for folder in source_folders),
    ],
    package_dir={"falkor_torch.csrc": "csrc", "torchcsprng": "falkor_torch/torchcsprng"},
    package_data={"": ["py.typed", "*.h", "*.cpp", "*.cuh", "*.cu"]},
    # pip's isolated build has no torch, and one that it fetched might not be the user's.
    ext_modules=[Extension("falkor_torch._native.prebuilt", [])] if find_spec("torch") else [],
    cmdclass={"build_ext": BuildAhead},
)
