"""The services on loopback. Their callers share the machine's cores with them."""

import asyncio
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

import falkor_torch as ft
from benchmarks import sink
from benchmarks.measure import Row, cpu_seconds, memory_row, rate_row, resident_peak
from benchmarks.parties import SERVERS, resnet18
from falkor_torch import ops
from falkor_torch.encoding import StateDict
from falkor_torch.network import Address
from falkor_torch.network.remote import Caller, Remote
from falkor_torch.network.retries import Patience
from falkor_torch.network.transfers import Sending
from falkor_torch.services.vector_bodies import VectorBody
from falkor_torch.wire import bytes_of
from testbed.cluster import Cluster

_TINY = {"w": torch.zeros(1)}  # a global model, where only uploads are timed
_THREADS = 32


def run(quick: bool) -> Iterator[Row]:
    """Measure a funnel's intake and memory, and a round of many small clients."""
    model = resnet18()
    yield _intake(model, clients=10 if quick else 20, repeats=1 if quick else 3)
    few, many = 10, 30 if quick else 1000
    large, small = _peak_memory(model, many), _peak_memory(model, few)
    yield memory_row(
        f"A funnel's memory, {many:,} ResNet-18 clients beside {few}", large, small, 0.9
    )
    yield from _crowd(300 if quick else 10_000)


def _intake(model: StateDict, clients: int, repeats: int) -> Row:
    with (
        _joined(model, clients) as cluster,
        sink.running(cluster.identities["root"], cluster.folder) as bare,
    ):
        times = [[_upload_at_once(cluster, each) for each in (None, bare)] for _ in range(repeats)]
    ours, baseline = map(min, zip(*times, strict=True))
    name = "A funnel takes in ResNet-18 uploads, beside a bare TLS sink"
    return rate_row(name, 8 * cluster.job.words * clients, ours, baseline, 0.7)


def _peak_memory(model: StateDict, clients: int) -> int:
    with _joined(model, clients) as cluster:
        _upload_at_once(cluster, None)
        return resident_peak(cluster.processes["root"].pid)


def _crowd(clients: int) -> Iterator[Row]:
    model = {"w": torch.ones(100)}
    with _cluster(model, clients, SERVERS) as cluster:
        remotes = [cluster.client(index) for index in range(clients)]

        def take_part(index: int) -> None:
            if round_ := remotes[index].next_round():
                remotes[index].submit(round_, model)

        def one_round() -> None:
            number = cluster.coordinator.open_round(model, deadline=3600)
            _for_each(take_part, clients)
            result = cluster.coordinator.result(number)
            if result.clients != clients or not torch.equal(result.mean["w"], model["w"]):
                raise RuntimeError("the round's result is wrong")

        def enrol() -> None:
            _for_each(lambda index: remotes[index].join(), clients)

        for name, work in (("enrol with 3 servers", enrol), ("finish a round", one_round)):
            pids = [cluster.processes[each].pid for each in ("root", "server-0")]
            start, before = time.perf_counter(), [cpu_seconds(pid) for pid in pids]
            work()
            seconds = time.perf_counter() - start
            root, server = (
                (cpu_seconds(p) - b) / clients for p, b in zip(pids, before, strict=True)
            )
            costs = f"CPU for each: {root * 1e3:.1f} ms at the root, {server * 1e3:.1f} at a server"
            yield Row(f"{clients:,} small clients {name}", f"{seconds:.3g} s", costs, None, None)


def _upload_at_once(cluster: Cluster, bare: str | None) -> float:
    """Open a round, and time the same words from every client to the root, or to a bare sink."""
    number = cluster.coordinator.open_round(_TINY, deadline=3600)
    round_ = cluster.plan().round_of(cluster.job)
    words: Tensor = torch.empty(cluster.job.words, dtype=torch.int64).random_()

    sections, checksums = cluster.job.sections, ops.fold(words)
    body = VectorBody(sections, lambda index: sections[index].of(words), lambda: checksums)
    key, address = cluster.identities["root"].public, bare or cluster.addresses["root"]

    async def send(client: ft.Identity) -> None:
        nonce = os.urandom(16).hex()
        async with Caller(client, cluster.job.digest) as caller:
            root = Remote(caller, "root", key, Address.parse(address))
            if bare:
                await root.request("PUT", f"/{nonce}", [bytes_of(words)])
            else:
                path = f"/rounds/{number}/uploads/{nonce}?round={round_.digest.hex()}"
                await Sending(root, path, body.size, body.read).complete(Patience(600))

    async def send_all() -> float:
        start = time.perf_counter()
        await asyncio.gather(*map(send, cluster.client_identities[1:]))
        return time.perf_counter() - start

    seconds = asyncio.run(send_all())
    cluster.coordinator.cancel_round()
    return seconds


@contextmanager
def _joined(model: StateDict, clients: int) -> Iterator[Cluster]:
    """One more client joins and never uploads, so that the round stays open."""
    with _cluster(model, clients + 1, servers=2) as cluster:
        _for_each(lambda index: cluster.client(index).join(), clients + 1)
        yield cluster


@contextmanager
def _cluster(model: StateDict, clients: int, servers: int) -> Iterator[Cluster]:
    # /tmp is often in memory.
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        Cluster(Path(folder), model, clients, servers=servers, max_clients=clients) as cluster,
    ):
        yield cluster


def _for_each(work: Callable[[int], None], clients: int) -> None:
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(work, range(clients)))
