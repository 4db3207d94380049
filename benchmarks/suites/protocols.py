"""The simulator's speed beside OLYMPIA's, and its clock beside real processes over TLS."""

import os
import resource
import time
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.measure import Row, best_times, in_fresh_process, memory_row, time_row
from falkor_torch.errors import IntegrityError
from falkor_torch.parties import Expect, Send
from falkor_torch.schemes import Member, RoundProgram
from falkor_torch.schemes.plain import Plain
from falkor_torch.simulator import Network, simulate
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

    overhead = _overhead()
    for name in ["bonawitz"] if quick else REAL:
        for clients in [5] if quick else [5, 10, 20]:
            yield from _beside_real_time(name, _inputs(clients, 10_000), overhead)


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


class _PingPong(Plain):
    """Passes an empty message back and forth, to find what the transport spends on one."""

    TRIPS = 100

    def client(self, me: Member, values: Tensor) -> RoundProgram:
        for _ in range(self.TRIPS if me.id == 0 else 0):
            yield from me.ask("ping", b"", 0)
        return (yield from super().client(me, values))

    def server(self, me: Member) -> RoundProgram:
        for _ in range(self.TRIPS):
            yield Send("ping", (yield Expect("ping", [0], 0)))
        return (yield from super().server(me))


def _overhead() -> float:
    return min(run_in_processes(_PingPong, _inputs(2, 1), rounds=5).seconds) / _PingPong.TRIPS / 4


def _beside_real_time(name: str, inputs: Tensor, overhead: float) -> Iterator[Row]:
    real = min(run_in_processes(name, inputs, rounds=8).seconds)
    cores = len(os.sched_getaffinity(0))
    for model, network in {
        "with a core each and no overhead": Network(),
        f"on {cores} cores at {overhead * 1e6:.0f} µs a message": Network(
            overhead=overhead, cores=cores
        ),
    }.items():
        seconds = min(simulate(name, inputs, network=network).seconds for _ in range(3))
        work = f"{name}, {len(inputs)} x 10,000, real time vs simulated {model}"
        yield time_row(work, real, seconds, None)
