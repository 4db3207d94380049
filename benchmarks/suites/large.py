"""A deployed round of a billion values, and the memory of rounds of large models.

It needs 12 GB of memory, and 60 GB of free disk in /var/tmp.
"""

import asyncio
import os
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import torch

import falkor_torch as ft
from benchmarks import large_round, sink
from benchmarks.large_round import CLIENTS, SERVERS, Measured
from benchmarks.measure import Row, in_fresh_process, memory_row, peak_memory, time_row
from falkor_torch.aggregation.needs import WORKING_MEMORY
from falkor_torch.network import Address
from falkor_torch.network.bodies import PIECE_BYTES
from falkor_torch.network.remote import Caller, Remote
from falkor_torch.wire import WORD_BYTES


def run(quick: bool) -> Iterator[Row]:
    """Yield the rows."""
    values = 10**8 if quick else 10**9
    with _folder() as folder:
        measured = large_round.run(Path(folder), values)
    name = f"A round of {values:,} bfloat16 values"
    bare = _bare_seconds(measured.job)
    yield time_row(
        f"{name}, vs its bytes over bare TLS to the disk", measured.seconds, bare, 1 / 1.5
    )
    yield from _memory_rows(name, measured)

    values //= 4
    privacy = ft.Privacy(clip_norm=1, noise_multiplier=1, rounds=1)
    with _folder() as folder:
        measured = large_round.run(Path(folder), values, privacy)
    yield from _memory_rows(f"A round of {values:,} with privacy", measured)

    used, held = in_fresh_process(_local_federation, values)
    name = f"LocalFederation, {values:,} values: memory vs one sum and the result"
    yield memory_row(name, used, held, held / (held + WORKING_MEMORY / 4))


def _memory_rows(name: str, measured: Measured) -> Iterator[Row]:
    for role in ("root", "server", "client", "coordinator"):
        used = max(rise for party, rise in measured.memory.items() if party.startswith(role))
        yield memory_row(f"{name}: memory of a {role}, vs the limit", used, WORKING_MEMORY, 1)


def _bare_seconds(job: ft.Job) -> float:
    """Send what a round moves, in the round's order and as many at once."""
    model, vector = job.layout.nbytes, job.words * WORD_BYTES
    steps = [[model], [model] * CLIENTS, [vector] * CLIENTS, [vector] * SERVERS, [model]]
    identity, piece = ft.Identity.generate(), memoryview(os.urandom(PIECE_BYTES))

    async def pieces(size: int) -> AsyncIterator[memoryview]:
        for start in range(0, size, len(piece)):
            yield piece[: size - start]

    async def send(address: str, sizes: list[int]) -> float:
        async with Caller(identity, job.digest) as caller:
            remote = Remote(caller, "the sink", identity.public, Address.parse(address))
            start = time.perf_counter()
            await asyncio.gather(*(remote.send(f"/{n}", s, pieces(s)) for n, s in enumerate(sizes)))
            return time.perf_counter() - start

    seconds = 0.0
    for sizes in steps:
        with _folder() as folder, sink.running(identity, Path(folder)) as address:
            os.sync()
            seconds += asyncio.run(send(address, sizes))
    return seconds


def _local_federation(values: int) -> tuple[int, int]:
    model = {k: torch.ones_like(v, device="cpu") for k, v in large_round.template(values).items()}
    ft.LocalFederation({"w": torch.ones(1)}, 2, min_clients=2)  # which loads the kernels
    federation = ft.LocalFederation(model, CLIENTS, min_clients=2, servers=SERVERS)
    updates = ((index, model, 1) for index in range(CLIENTS))
    used = peak_memory(lambda: federation.aggregate(updates, model=model))
    return used, federation.job.words * WORD_BYTES + federation.job.layout.nbytes


def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(dir="/var/tmp")  # /tmp is often in memory
