"""One server's share at the scale of the Falkor paper's largest study."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import falkor_torch as ft
from benchmarks.measure import (
    Row,
    best_times,
    in_fresh_process,
    memory_row,
    peak_memory,
    random_bytes,
    time_row,
)
from falkor_torch.aggregation.store import Store

CLIENTS = 254_555
WORDS = 186_657


def run(quick: bool) -> Iterator[Row]:
    """Yield the rows."""
    clients = CLIENTS // 16 if quick else CLIENTS
    identity, other = ft.Identity.generate(), ft.Identity.generate()
    model = {"weights": torch.empty(WORDS)}
    job = ft.Job(model, [identity.public, other.public], min_clients=2, max_clients=clients)
    members = sorted(os.urandom(32) for _ in range(clients))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "server.sqlite")
        # Real enrolments would fill it the same way, in a few minutes.
        Store(path, job.digest, identity.id).add_secrets((m[:16], os.urandom(48)) for m in members)
        tickets = [ft.Server(job, each, store=path).ticket(0) for each in (identity, other)]
        cohort = ft.Cohort(job.round(0, tickets=tickets).id, b"".join(members))
        share, alone, memory = in_fresh_process(_measure, job, identity, path, cohort)
    name = f"Server.share, {clients:,} x {WORDS:,}"
    yield time_row(f"{name}, vs mask_sum alone", share, alone, 1 / 1.05)
    yield memory_row(f"{name}, memory above idle vs the limit", memory, 200e6, 1)


def _measure(
    job: ft.Job, identity: ft.Identity, path: Path, cohort: ft.Cohort
) -> tuple[float, float, int]:
    torch.set_num_threads(1)
    keys, ivs = random_bytes(len(cohort), 32), random_bytes(len(cohort), 16)
    ft.mask_sum(keys, ivs, 1)

    def start_and_share() -> None:  # so that reading the store counts too
        with ft.Server(job, identity, store=path) as server:
            server.share(cohort)

    peaks = []
    share, alone = best_times(
        lambda: peaks.append(peak_memory(start_and_share)),
        lambda: ft.mask_sum(keys, ivs, job.words),
        repeats=2,
    )
    return share, alone, peaks[0]
