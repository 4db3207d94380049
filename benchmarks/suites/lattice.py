"""The lattice core, and the schemes that are built on it."""

import os
from collections.abc import Iterator
from functools import partial

import flint
import torch

from benchmarks import consortium
from benchmarks.measure import Row, best_times, memory_row, time_row
from falkor_torch.lattice import PRIME, Ring
from falkor_torch.schemes.homomorphic import PROTOCOLS, Averaging, LocalConsortium, dhsa
from falkor_torch.simulator import simulate

CLIENTS, LENGTH = 16, 2**20
MODEL_VALUES = 11_000_000
MODEL_CLIENTS = {"dhsa": 10, "mkhe_v2": 10, "mkhe_v1": 3, "threshold_bfv": 3}  # two are slow

# Seconds for a party plus the aggregator with Lattigo on an i7-10750H: the best of each table in
# Pedrouzo-Ulloa's report. It has none for version 1.
LATTIGO_QUOTES = {"mkhe_v2": 1.244, "threshold_bfv": 2.323}
DHSA_MASK_QUOTE = 0.624  # for 10^6 values, in its paper


def run(quick: bool) -> Iterator[Row]:
    """Yield the rows."""
    repeats = 3 if quick else 10
    yield from _core(repeats)
    yield from _rounds(1 if quick else 2)
    yield from _traffic()
    for scheme in PROTOCOLS:
        yield _small_model(scheme, repeats)
    for scheme, clients in ({"dhsa": 2, "mkhe_v2": 2} if quick else MODEL_CLIENTS).items():
        yield from _large_model(scheme, clients)


def _core(repeats: int) -> Iterator[Row]:
    seed = os.urandom(32)
    for degree in (2048, 16384):
        ring = Ring(degree, (PRIME,))
        a, b = ring.uniform(seed, 2)
        theirs = [flint.nmod_poly(each.flatten().tolist(), PRIME) for each in (a, b)]
        times = best_times(
            partial(_product, ring, a, b),
            partial(theirs[0].__mul__, theirs[1]),
            repeats=5 * repeats,
        )
        yield time_row(f"polynomial product, degree {degree:,}, vs FLINT", times[0], times[1], 2)

    mask = partial(dhsa.generate, seed, dhsa.SEED_RING.uniform(seed, 1), 10**6, 32)
    (one_thread,) = best_times(mask, repeats=repeats)
    yield _quoted("DHSA mask, 1,000,000 values, vs its paper", one_thread, DHSA_MASK_QUOTE)
    torch.set_num_threads(2)
    (two_threads,) = best_times(mask, repeats=repeats)
    torch.set_num_threads(1)
    yield time_row("DHSA mask, two threads vs one", two_threads, one_thread, None)


def _product(ring: Ring, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return ring.multiply(ring.transform_(a.clone()), ring.transform_(b.clone()))


def _rounds(repeats: int) -> Iterator[Row]:
    inputs = torch.randint(-(2**20), 2**20, (CLIENTS, LENGTH))
    for name, protocol in PROTOCOLS.items():
        reports = (simulate(protocol, inputs) for _ in range(repeats))
        seconds = min(report.client_seconds + report.server_seconds for report in reports)
        work = f"{name}, {CLIENTS} x {LENGTH:,}, a client plus the server"
        yield _quoted(work, seconds, LATTIGO_QUOTES.get(name))


def _traffic() -> Iterator[Row]:
    """Count one round with all of its set-up, which is the worst case."""
    clients, length = 10, 10**6
    report = simulate(dhsa.Dhsa, torch.zeros(clients, length, dtype=torch.int64))
    sent = report.client_bytes_sent + report.setup.client_bytes_sent
    received = report.client_bytes_received + report.setup.client_bytes_received
    name = f"DHSA traffic each way with set-up, {clients} x {length:,}, vs float32"
    yield memory_row(name, max(sent, received), 4 * length, 1 / 1.5)


def _small_model(scheme: str, repeats: int) -> Row:
    clients, model = 10, {f"layer {i}": torch.rand(1000) for i in range(20)}
    local = LocalConsortium(Averaging(scheme, model, clients=clients, bound=1, max_weight=1))
    updates = [(client, model, 1) for client in range(clients)]
    (seconds,) = best_times(partial(local.aggregate, updates), repeats=repeats)
    return _quoted(f"{scheme}, LocalConsortium, {clients} x 20,000, all parties", seconds, None)


def _large_model(scheme: str, clients: int) -> Iterator[Row]:
    *each_client, server = consortium.run(scheme, clients, MODEL_VALUES)
    if (error := max(client.max_error for client in each_client)) > 1e-5:
        raise RuntimeError(f"{scheme} got a mean that is off by {error}")
    work = f"{scheme} over TLS, {clients} x {MODEL_VALUES:,} floats"
    for role, parties in (("a client", each_client), ("the server", [server])):
        yield _quoted(f"{work}, CPU of {role}", max(p.cpu_seconds for p in parties), None)
        yield memory_row(f"{work}, memory of {role}", max(p.peak_bytes for p in parties), 1e9, 1)


def _quoted(name: str, ours: float, quote: float | None) -> Row:
    row = time_row(name, ours, quote or ours, None)
    return row._replace(baseline=f"{row.baseline} (quoted)" if quote else "", ratio=None)
