"""Work on shares by three servers and the dealer, in one process and over TLS, and noise."""

import multiprocessing
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier
from typing import Any

import torch

import falkor_torch as ft
from benchmarks.measure import Row, best_times, in_fresh_process, memory_row, peak_memory, time_row
from falkor_torch import mpc, ops
from falkor_torch.aggregation import deal
from falkor_torch.encoding import StateDict
from falkor_torch.network import Peer, run_over_tls
from falkor_torch.parties import Expect, Program, Send, run_together

SERVERS = 3
LSTM_WEIGHTS = 187_457


class Deployment:
    """A job with durable stores, and the total of its latest round."""

    def __init__(self, folder: str, update: StateDict, **options: Any) -> None:  # noqa: ANN401
        self.identities = [ft.Identity.generate() for _ in range(SERVERS + 1)]
        publics = [identity.public for identity in self.identities[:SERVERS]]
        self.job = ft.Job(update, publics, min_clients=2, updates="changes", **options)
        self._folder, self._update, self._number = folder, update, -1
        self._clients = [ft.Client(self.job) for _ in range(2)]
        for me in range(SERVERS):
            self.server(me).enrol(*(client.enrolments()[me] for client in self._clients))

    def collect(self) -> None:
        """Sum the uploads of a new round."""
        self._number += 1
        tickets = [self.server(me).ticket(self._number) for me in range(SERVERS)]
        funnel = ft.Funnel(self.job.round(self._number, tickets=tickets))
        for client in self._clients:
            funnel.add(client.mask(funnel.round, self._update))
        self.total = funnel.close()

    def server(self, me: int) -> ft.Server:
        """Start a server from its store."""
        return ft.Server(self.job, self.identities[me], store=Path(self._folder, f"store-{me}"))

    def program(self, me: int) -> Program[Any]:
        """Return a server's or the dealer's part in the latest round."""
        return deal(self.job) if me == SERVERS else self.server(me).release(self.total)

    def release(self, traffic: Counter[str]) -> None:
        """Run the latest round's release in this process."""
        programs = {me: _counted(self.program(me), me, traffic) for me in range(SERVERS + 1)}
        *shares, _ = run_together(programs).values()
        ft.reconstruct(self.job, self.total, shares)


def run(quick: bool) -> Iterator[Row]:
    """Yield the rows. A ratio against a limit is that limit over our time."""
    repeats = 2 if quick else 4
    basis = torch.linalg.qr(torch.randn(101, 101, dtype=torch.float64))[0]
    system = {"gradient": basis[0], "hessian": basis * torch.logspace(0, 6, 101) @ basis.T}
    lstm = {"w": torch.randn(LSTM_WEIGHTS) / 100}
    cases: list[tuple[str, StateDict, mpc.Release, float | None]] = [
        ("Newton, 101 x 101", system, mpc.Newton(), 2),
        (f"FedAdam, {LSTM_WEIGHTS:,} weights", lstm, mpc.FedAdam(), 5),
        ("FedAdam as in the paper", lstm, mpc.FedAdam(variant="falkor"), 5),
        ("FedYogi", lstm, mpc.FedYogi(), None),
        ("FedAvg", lstm, mpc.FedAvg(), None),
        ("FedAdam, 1,000 weights", {"w": lstm["w"][:1000]}, mpc.FedAdam(), None),
    ]
    for name, update, release, limit in cases[:2] if quick else cases:
        with tempfile.TemporaryDirectory() as folder:
            deployment = Deployment(folder, update, release=release)
            seconds, traffic = _in_one_process(deployment, repeats)
            yield _limit_row(f"{name}, one thread ({traffic})", seconds, limit)
            if limit is not None:
                seconds = _over_tls(deployment, repeats)
                yield _limit_row(f"{name}, four processes over TLS", seconds, limit)

    small, large = (2**16, 3 * 2**16) if quick else (2**18, 2**21)
    used = [in_fresh_process(_memory_of_a_step, weights) for weights in (large, small)]
    name = f"FedAdam memory of all parties, {large:,} weights vs {small:,}"
    yield memory_row(name, used[0], used[1], None)
    yield from _noise(2 * 10**6 if quick else 11 * 10**6, repeats)


def _limit_row(name: str, seconds: float, limit: float | None) -> Row:
    if limit is None:
        return Row(name, f"{seconds:.3g} s", "", None, None)
    return Row(name, f"{seconds:.3g} s", f"limit {limit:g} s", limit / seconds, 1)


def _counted(program: Program[Any], me: int, traffic: Counter[str]) -> Program[Any]:
    inbox, has_sent = None, False
    try:
        while True:
            request = program.send(inbox)  # type: ignore[arg-type]
            if isinstance(request, Send):
                traffic[f"bytes {me}"] += sum(memoryview(b).nbytes for b in request.bodies.values())
            traffic[f"rounds {me}"] += has_sent and isinstance(request, Expect)
            has_sent = isinstance(request, Send)
            inbox = yield request
    except StopIteration as stop:
        return stop.value


def _in_one_process(deployment: Deployment, repeats: int) -> tuple[float, str]:
    times, traffic = [], Counter[str]()
    for _ in range(repeats):
        deployment.collect()
        times += best_times(lambda: deployment.release(traffic), repeats=1)
    seconds = min(times)
    server, dealer = (traffic[f"bytes {me}"] / repeats / 1e6 for me in (0, SERVERS))
    rounds = traffic["rounds 0"] // repeats
    return seconds, f"{rounds} rounds; a server sends {server:.3g} MB, the dealer {dealer:.3g} MB"


def _over_tls(deployment: Deployment, repeats: int) -> float:
    """Return the best time of the slowest party, with the handshakes."""
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in deployment.identities]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # so that torch is imported once
    with context.Manager() as manager, ProcessPoolExecutor(len(listeners), context) as pool:
        start = manager.Barrier(len(listeners), timeout=300)
        times = []
        for _ in range(repeats):
            deployment.collect()
            parties = [
                pool.submit(_party, deployment, me, listeners, start)
                for me in range(len(listeners))
            ]
            times.append(max(party.result() for party in parties))
    return min(times)


def _party(
    deployment: Deployment, me: int, listeners: list[socket.socket], start: Barrier
) -> float:
    torch.set_num_threads(1)
    ports = [listener.getsockname()[1] for listener in listeners]
    peers = {
        other: Peer(identity.public, f"127.0.0.1:{ports[other]}" if other < me else None)
        for other, identity in enumerate(deployment.identities)
        if other != me
    }
    ops.zero_words(1, "cpu")  # load the kernels before the clock starts
    start.wait()
    began = time.perf_counter()
    run_over_tls(
        deployment.program(me),
        me=me,
        identity=deployment.identities[me],
        peers=peers,
        session=deployment.total.cohort.digest,
        listen=listeners[me].dup(),
    )
    return time.perf_counter() - began


def _memory_of_a_step(weights: int) -> int:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        deployment = Deployment(folder, {"w": torch.zeros(weights)}, release=mpc.FedAdam())
        deployment.collect()
        return peak_memory(lambda: deployment.release(Counter()))


def _noise(values: int, repeats: int) -> Iterator[Row]:
    import opendp.prelude as dp

    privacy, few = ft.Privacy(clip_norm=1, noise_multiplier=1), 10_000
    dp.enable_features("contrib")
    integers = dp.vector_domain(dp.atom_domain(T="i64"))
    opendp = dp.m.make_gaussian(integers, dp.l2_distance(T="i64"), 2.0**24)
    update = {"w": torch.randn(values)}
    with tempfile.TemporaryDirectory() as folder:
        noisy = Deployment(folder, update, privacy=privacy)
        noisy.collect()
        server, cohort = noisy.server(0), noisy.total.cohort
        ours, theirs = best_times(
            lambda: server.share(cohort), lambda: opendp([0] * few), repeats=repeats
        )
    name, rate = "Server.share with noise", f"{values / ours / 1e6:.3g}M values/s"
    yield Row(name, rate, "limit 5M values/s", values / ours / 5e6, 1)
    yield time_row(f"{name}, a value, vs OpenDP", ours / values, theirs / few, 2)

    jobs = noisy.job, ft.Job(update, noisy.job.servers, min_clients=2)
    clipping, plain = (ft.Client(job) for job in jobs)
    ours, theirs = best_times(
        lambda: clipping.mask(jobs[0].round(0), update),
        lambda: plain.mask(jobs[1].round(0), update),
        repeats=3 * repeats,
    )
    yield time_row(f"Client.mask, {values:,} values, clipped vs not", ours, theirs, None)
