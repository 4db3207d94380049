"""Starts pytest on two emulated GPUs: python -m tests.emulator tests/gpu/test_rounds.py -x"""

import os
import sys

import pytest

from tests.emulator import build


def main():
    try:
        build.require_tools()
    except pytest.skip.Exception as skip:
        print(f"SKIPPED the emulator: {skip.msg}", file=sys.stderr)  # noqa: T201
        return
    except pytest.fail.Exception as failure:
        sys.exit(f"FAILED to start the emulator: {failure.msg}")
    environment = {
        **os.environ,
        "LD_PRELOAD": f"{build.runtime()} {os.environ.get('LD_PRELOAD', '')}".strip(),
        "TORCH_CUDA_ARCH_LIST": "9.0+PTX",
    }
    options = ["-p", "tests.emulator.plugin", "-o", "testpaths=tests/gpu", *sys.argv[1:]]
    os.execve(sys.executable, [sys.executable, "-m", "pytest", *options], environment)


if __name__ == "__main__":
    main()
