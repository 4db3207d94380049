"""The build at first use, in fresh processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import falkor_torch as ft
from falkor_torch._native import toolchain
from tests.tools import python

FIRST_USE = """
import torch, falkor_torch
keys = torch.zeros(1, 32, dtype=torch.uint8)
print(hex(torch.ops.falkor.mask_sum(keys, keys[:, :16], 1).item() % 2**64))
"""
ZERO_KEY_WORD = "0x898940a278c095dc"  # AES-256 of a zero block under a zero key starts dc95c078


def test_import_compiles_nothing_and_needs_no_cryptography(tmp_path):
    program = "import sys, falkor_torch; print('cryptography' in sys.modules)"
    assert python("-c", program, TORCH_EXTENSIONS_DIR=str(tmp_path)).stdout.strip() == "False"
    assert not list(tmp_path.iterdir())


def test_every_public_name_exists():
    assert all(callable(getattr(ft, name)) for name in ft.__all__)
    assert set(ft.__all__) <= set(dir(ft))
    assert not hasattr(ft, "nothing")


def test_a_killed_build_blocks_nobody_and_two_users_build_once(tmp_path):
    cache = tmp_path / "a cache"

    def start():
        return subprocess.Popen(
            [sys.executable, "-c", FIRST_USE],
            env={**os.environ, "TORCH_EXTENSIONS_DIR": str(cache)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    killed = start()
    while not any(cache.glob("*/*/build.ninja")):
        assert killed.poll() is None, killed.communicate()
        time.sleep(0.01)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()

    outputs = [process.communicate() for process in (start(), start())]
    assert [out.strip() for out, _ in outputs] == [ZERO_KEY_WORD] * 2, outputs
    assert sorted(err.count("compiling the CPU kernels") for _, err in outputs) == [0, 1]
    assert sorted(path.suffix for path in cache.glob("*/*")) == [".lock", ".so"]


@pytest.mark.parametrize(
    ("environment", "cure"),
    [({"PATH": "/nowhere"}, "apt install g++"), ({"TORCH_EXTENSIONS_DIR": "/proc/x"}, "can write")],
)
def test_what_stops_a_build_is_named(tmp_path, environment, cure):
    environment = {"TORCH_EXTENSIONS_DIR": str(tmp_path), **environment}
    error = python("-c", FIRST_USE, check=False, **environment).stderr.splitlines()[-1]
    assert "BuildError" in error
    assert cure in error


def test_a_missing_nvcc_names_the_cure(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(toolchain, "_toolkit_candidates", lambda _: [Path(tmp_path)])
    with pytest.raises(ft.BuildError, match="'cuda' extra, or set CUDA_HOME"):
        toolchain.find_cuda_home()
