"""The simulator's speed beside OLYMPIA's, and its clock beside real processes over TLS."""

import os
import resource
import statistics
import time
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.measure import Row, best_times, in_fresh_process, memory_row, time_row
from falkor_torch.errors import IntegrityError
from falkor_torch.simulator import simulate
from falkor_torch.simulator.processes import run_in_processes

# OLYMPIA's wall time for 64 clients of 10,000 values on an EPYC Zen 3, and the factor to beat.
OLYMPIA = {"bonawitz": (8.1, 2), "bell": (5.2, 2), "stevens": (68, 10), "acorn": (76, 10)}
REAL = ["plain", "falkor", "shamir", "stevens", "bonawitz", "bell", "sharing_sharing", "acorn"]


def run(quick: bool) -> Iterator[Row]:
    """Yield the rows."""
    inputs = _inputs(64, 10_000)
    for name, (quoted, factor) in OLYMPIA.items():
        (seconds,) = best_times(partial(_simulate, name, inputs), repeats=2 if quick else 5)
        work = f"simulate {name}, 64 x 10,000, vs OLYMPIA (goal: {quoted / factor:.3g} s)"
        yield Row(work, f"{seconds:.3g} s", f"{quoted} s (quoted)", None, None)

    clients = 500 if quick else 10_000
    seconds, memory = in_fresh_process(_many_clients, clients)
    work, target = f"simulate bell, {clients:,} x 100", None if quick else 1
    yield time_row(f"{work}, vs the limit for 10,000 clients", seconds, 600, target)
    yield memory_row(f"{work}, memory vs the limit for 10,000 clients", memory, 4e9, target)

    for name in ["bonawitz"] if quick else REAL:
        for clients in [5] if quick else [5, 10, 20]:
            yield from _beside_real_time(name, _inputs(clients, 10_000))


def _inputs(clients: int, length: int) -> Tensor:
    return torch.randint(-(2**24), 2**24, (clients, length))


def _simulate(name: str, inputs: Tensor) -> None:
    report = simulate(name, inputs, drop=range(19, len(inputs), 20))
    if not torch.equal(report.sum, inputs[report.clients].sum(0)):
        raise IntegrityError(f"{name} gave a wrong sum")


def _many_clients(clients: int) -> tuple[float, int]:
    _simulate("bell", _inputs(2, 1))
    start = time.perf_counter()
    _simulate("bell", _inputs(clients, 100))
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _beside_real_time(name: str, inputs: Tensor) -> Iterator[Row]:
    real = statistics.median(run_in_processes(name, inputs, rounds=8).seconds[1:])
    report = simulate(name, inputs, rounds=7)
    # The real parties share this machine's cores, and the simulated ones have one each.
    cores = len(os.sched_getaffinity(0))
    shared = (len(inputs) * report.client_seconds + report.server_seconds) / cores
    work = f"{name}, {len(inputs)} x 10,000, real time vs"
    yield time_row(f"{work} simulated", real, report.seconds, None)
    yield time_row(f"{work} simulated on {cores} cores", real, max(shared, report.seconds), None)
