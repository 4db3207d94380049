"""Measures the numbers behind the plots."""

import itertools
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

import torch

from benchmarks.measure import random_bytes
from benchmarks.paper import twitter
from benchmarks.paper.contenders import Device, Effort, time_shape
from falkor_torch import ops

# The paper goes up to 2^18 clients and 8 MB a stream.
GRID_CLIENTS = [4**power for power in range(1, 10)]
GRID_WORDS = [10**power for power in range(1, 7)]
STUDY_CLIENTS = [10, 100, 1_000, 10_000, 100_000, twitter.CLIENTS]

_FULL = Effort(cpu_words=5 * 10**8, repeats=3)
_QUICK = Effort(cpu_words=10**7, repeats=2)


class Cell(TypedDict):
    """One shape: each contender's time for all of it, and the fraction that was run."""

    clients: int
    words: int
    seconds: dict[str, float]
    fraction: dict[str, float]


class Figures(TypedDict):
    """A whole run. The times of the study are those of one round."""

    version: int
    device: Device
    machine: str
    grid: list[Cell]
    study: list[Cell]
    training_seconds: list[float]


def measure(device: Device, quick: bool, report: Callable[[Cell], None]) -> Figures:
    """Time every shape with one CPU thread. A quick run has a coarser grid."""
    torch.set_num_threads(1)
    machine = _describe(device)
    effort, step = (_QUICK, 2) if quick else (_FULL, 1)
    keys, ivs = (random_bytes(GRID_CLIENTS[-1], width) for width in (32, 16))

    def cell(clients: int, words: int) -> Cell:
        timings = time_shape(device, keys[:clients], ivs[:clients], words, effort)
        seconds = {name: timing.seconds for name, timing in timings.items()}
        fraction = {name: timing.fraction for name, timing in timings.items()}
        report(found := Cell(clients=clients, words=words, seconds=seconds, fraction=fraction))
        return found

    shapes = itertools.product(GRID_CLIENTS[::step], GRID_WORDS[::step])
    return Figures(
        version=1,
        device=device,
        machine=machine,
        grid=[cell(*shape) for shape in shapes],
        study=[cell(clients, twitter.WORDS) for clients in STUDY_CLIENTS],
        training_seconds=[twitter.training_seconds(c, effort.repeats) for c in STUDY_CLIENTS],
    )


def _describe(device: Device) -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    card = [torch.cuda.get_device_name()] if device == "cuda" else []
    cpu = f"{models[0] if models else platform.machine()} ({ops.aes_backends()[0]})"
    load = f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores"
    return ", ".join([*card, cpu, f"torch {torch.__version__}", load])
