"""States that a user's program may have put torch in."""

from contextlib import contextmanager, nullcontext

import pytest
import torch


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def last_gpu():
    return f"cuda:{torch.cuda.device_count() - 1}"


SETTINGS = {
    "plain": nullcontext,
    "default_cuda": lambda: torch.device("cuda"),
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cuda"),
    "side_stream": lambda: torch.cuda.stream(torch.cuda.Stream()),
    "last_gpu": lambda: torch.cuda.device(last_gpu()),
    "deterministic": deterministic,
}

every_setting = pytest.mark.parametrize("setting", SETTINGS, indirect=True)
either_default_device = pytest.mark.parametrize("setting", ["plain", "default_cuda"], indirect=True)
