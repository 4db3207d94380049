"""How time and memory are measured."""

import multiprocessing
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Row(NamedTuple):
    """One comparison. It meets its target if the ratio is at least that.

    A baseline that is only quoted has no ratio.
    """

    name: str
    ours: str
    baseline: str
    ratio: float | None
    target: float | None


def best_times(*calls: Callable[[], object], repeats: int) -> list[float]:
    """Return each call's best time. They take turns, so a busy spell hits them alike."""
    best = [float("inf")] * len(calls)
    for _ in range(repeats):
        for i, call in enumerate(calls):
            start = time.perf_counter()
            result = call()
            best[i] = min(best[i], time.perf_counter() - start)
            del result
    return best


def time_row(name: str, ours: float, baseline: float, target: float | None) -> Row:
    """Compare two times in seconds."""
    return Row(name, _duration(ours), _duration(baseline), baseline / ours, target)


def rate_row(name: str, size: float, ours: float, baseline: float, target: float | None) -> Row:
    """Compare two times for the same number of bytes."""
    rates = (f"{size / seconds / 1e9:.3g} GB/s" for seconds in (ours, baseline))
    return Row(name, next(rates), next(rates), baseline / ours, target)


def memory_row(name: str, ours: float, baseline: float, target: float | None) -> Row:
    """Compare two sizes in bytes."""
    return Row(name, f"{ours / 1e6:.1f} MB", f"{baseline / 1e6:.1f} MB", baseline / ours, target)


def peak_memory(call: Callable[[], object]) -> int:
    """Return how far resident memory rises during a call. Use it in a fresh process."""
    before = reset_peak()
    call()
    return resident_peak() - before


def reset_peak(pid: int | None = None) -> int:
    """Let a process's peak count from now on, and return what it holds."""
    Path(f"/proc/{pid or 'self'}/clear_refs").write_text("5")
    return resident_peak(pid)


def in_fresh_process(function: Callable[..., T], *arguments: object) -> T:
    """Call a function where no earlier work has left memory for the allocator to reuse."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def random_bytes(rows: int, width: int) -> Tensor:
    """Return a uint8 matrix."""
    return torch.frombuffer(bytearray(os.urandom(rows * width)), dtype=torch.uint8).view(
        rows, width
    )


def resident_peak(pid: int | None = None) -> int:
    """Return the most memory that a process has held, by default this one."""
    (kilobytes,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid or 'self'}/status").read_text())
    return int(kilobytes) * 1024


def cpu_seconds(pid: int | None) -> float:
    """Return how long all the threads of a process have run."""
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _duration(seconds: float) -> str:
    if seconds < 1e-6:
        return f"{seconds * 1e9:.3g} ns"
    if seconds < 1e-3:
        return f"{seconds * 1e6:.3g} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"
