"""Every step of a round on models that nothing is tuned to, and what a first use costs."""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import falkor_torch as ft
from benchmarks.measure import Row, best_times, random_bytes, time_row
from benchmarks.parties import Parties, from_a_stranger, resnet18
from falkor_torch.aggregation.store import Store


def run(quick: bool) -> Iterator[Row]:
    """Yield the rows."""
    usual, repeats = 10**7, 2 if quick else 5
    models: dict[str, Callable[[], dict[str, Tensor]]] = {
        "10 values": lambda: {"w": torch.randn(10)},
        "1,000 tensors of 100": lambda: {str(i): torch.randn(100) for i in range(1000)},
        "1,000 tensors of 10,000": lambda: {str(i): torch.randn(10**4) for i in range(1000)},
        "10^7 bfloat16": lambda: {"w": torch.randn(usual).bfloat16()},
        "10^7 transposed": lambda: {"w": torch.randn(2500, 4000).T},
        "10^7 int64": lambda: {"w": torch.randint(1000, (usual,))},
    }
    if not quick:
        models["one tensor of 10^8"] = lambda: {"w": torch.randn(10 * usual)}
    for name, make in models.items():
        yield from _round(name, Parties(make(), clients=2), repeats)
    model = resnet18()
    for servers, threads in ((2, 1), (10, 1), (3, 2)):
        torch.set_num_threads(threads)
        name = f"ResNet-18, {servers} servers{', 2 threads' * (threads == 2)}"
        yield from _round(name, Parties(model, clients=2, servers=servers), repeats)
    torch.set_num_threads(1)
    yield from _with_the_model(model, repeats)
    yield from _stores(repeats, 10**4 if quick else 10**5)
    yield from _messages(Parties(model, clients=2), repeats)
    yield from _starts(quick)


def _round(name: str, parties: Parties, repeats: int) -> Iterator[Row]:
    """Each step is beside the bare kernel or the bare adds that it cannot do without."""
    job, upload, total = parties.job, parties.upload(), parties.total()
    shares = [server.share(total.cohort) for server in parties.servers]
    funnel, scratch = ft.Funnel(parties.round), total.words.clone()

    def streams(count: int) -> Callable[[], object]:
        return partial(ft.mask_sum, random_bytes(count, 32), random_bytes(count, 16), job.words)

    steps: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "Client.mask": (parties.upload, streams(len(shares))),
        "Funnel.add": (
            lambda: funnel.add(from_a_stranger(upload)),
            lambda: scratch.add_(upload.words),
        ),
        "Server.share": (lambda: parties.servers[0].share(total.cohort), streams(2)),
        "reconstruct": (
            lambda: ft.reconstruct(job, total, shares),
            lambda: [scratch.add_(share.words) for share in shares],
        ),
    }
    for step, calls in steps.items():
        ours, floor = best_times(*calls, repeats=repeats)
        yield time_row(f"{step}, {name}, vs its floor", ours, floor, None)


def _with_the_model(model: dict[str, Tensor], repeats: int) -> Iterator[Row]:
    """What it costs to take the round's model off each update."""
    bare, taken = Parties(model, clients=2), Parties(model, clients=2)
    taken.round = taken.job.round(0, model=model)
    name = "ResNet-18, with the round's model"
    (seconds,) = best_times(lambda: taken.job.round(0, model=model), repeats=repeats)
    yield _alone(f"job.round, {name}", seconds)
    ours, theirs = best_times(taken.upload, bare.upload, repeats=repeats)
    yield time_row(f"Client.mask, {name} vs without", ours, theirs, None)

    def opening(parties: Parties) -> Callable[[], object]:
        total = parties.total()
        shares = [server.share(total.cohort) for server in parties.servers]
        return partial(ft.reconstruct, parties.job, total, shares)

    ours, theirs = best_times(opening(taken), opening(bare), repeats=repeats)
    yield time_row(f"reconstruct, {name} vs without", ours, theirs, None)


def _stores(repeats: int, clients: int) -> Iterator[Row]:
    identity, other = ft.Identity.generate(), ft.Identity.generate()
    job = ft.Job({"w": torch.zeros(1)}, [identity.public, other.public], min_clients=2)
    with tempfile.TemporaryDirectory() as folder:
        path, numbers = Path(folder, "store"), itertools.count()
        enrolments = ((os.urandom(16), os.urandom(48)) for _ in range(clients))
        Store(path, job.digest, identity.id).add_secrets(enrolments)
        start = partial(ft.Server, job, identity, store=path)
        server = start()
        opening, drawing = best_times(start, lambda: server.ticket(next(numbers)), repeats=repeats)
    yield _alone(f"Opening and checking a store of {clients:,} clients", opening)
    yield _alone("Server.ticket", drawing)


def _messages(parties: Parties, repeats: int) -> Iterator[Row]:
    upload, job = parties.upload(), parties.job
    data = upload.to_bytes()
    call: Callable[[], object]
    for name, call in (
        ("Upload.to_buffers", upload.to_buffers),
        ("Upload.to_bytes", upload.to_bytes),
        ("Upload.from_bytes", partial(ft.Upload.from_bytes, data)),
    ):
        ours, copy = best_times(call, partial(bytearray, data), repeats=repeats)
        yield time_row(f"{name}, ResNet-18, vs a copy of its bytes", ours, copy, None)
    fresh = [ft.Client(job).enrolments()[0] for _ in range(20)]
    for name, call in (
        ("Identity.generate and .public", lambda: ft.Identity.generate().public),
        ("Job.from_bytes, ResNet-18", partial(ft.Job.from_bytes, job.to_bytes())),
        ("Client and its 3 enrolments", lambda: ft.Client(job).enrolments()),
        ("Server.enrol, in memory", lambda: parties.servers[0].enrol(fresh.pop())),
    ):
        yield _alone(name, best_times(call, repeats=20)[0])


def _starts(quick: bool) -> Iterator[Row]:
    def python(code: str, **environment: str) -> Callable[[], object]:
        command = [sys.executable, "-c", code]
        return partial(subprocess.run, command, check=True, env=os.environ | environment)

    first_draw = "import falkor_torch as ft; ft.secure_generator()"
    programs = {
        "import falkor_torch": "import falkor_torch",
        "import, and load the kernels": first_draw,
        "import the command line": "import falkor_torch.cli",
        "import the services": "import falkor_torch.services",
    }
    bare, *times = best_times(
        *map(python, ["import torch", *programs.values()]), repeats=1 if quick else 3
    )
    for name, seconds in zip(programs, times, strict=True):
        yield time_row(f"{name}, vs import torch", seconds, bare, None)
    if not quick:
        with tempfile.TemporaryDirectory() as cache:
            (seconds,) = best_times(python(first_draw, TORCH_EXTENSIONS_DIR=cache), repeats=1)
        yield _alone(f"The first build, on {len(os.sched_getaffinity(0))} cores", seconds)


def _alone(name: str, seconds: float) -> Row:
    return time_row(name, seconds, seconds, None)._replace(baseline="", ratio=None)
