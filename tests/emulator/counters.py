"""Counts what would cost time beside a real GPU. Tests get it from the `measure` fixture."""

import ctypes
from dataclasses import dataclass, fields

from tests.emulator import runtime


@dataclass(frozen=True)
class Traffic:
    launches: int = 0  # of falkor_torch's kernels; torch's own ops are not counted
    waits: int = 0  # of the host, for a GPU
    copies_to_gpu: int = 0
    bytes_to_gpu: int = 0
    copies_to_host: int = 0
    bytes_to_host: int = 0


NAMES = [field.name for field in fields(Traffic)]


def _totals():
    return (ctypes.c_uint64 * len(NAMES)).in_dll(runtime, "emulator_counts")


def measure(call):
    """Return the traffic of the whole process during a call."""
    before = list(_totals())
    call()
    return Traffic(*(now - then for now, then in zip(_totals(), before, strict=True)))


def record(**amounts):
    """Count traffic that does not pass through the runtime."""
    for name, amount in amounts.items():
        _totals()[NAMES.index(name)] += amount


def last_launch_stream():
    """Return what `Stream.cuda_stream` is for the stream of the latest launch."""
    return ctypes.c_uint64.in_dll(runtime, "emulator_last_stream").value
