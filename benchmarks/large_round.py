"""One deployed round of a large model, with a process for each party."""

import time
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import falkor_torch as ft
from benchmarks.measure import reset_peak, resident_peak
from falkor_torch.services import Coordinator, RemoteClient
from testbed.cluster import CONTEXT, Cluster

CLIENTS, SERVERS = 3, 2
_WIDTH = 4000
_LAYER_ROWS = 2500
_BLOCK = 2**20


class Measured(NamedTuple):
    """The time from `run_round` to a loaded result, and how far each party's memory rose."""

    job: ft.Job
    seconds: float
    memory: dict[str, int]


def template(values: int) -> dict[str, Tensor]:
    """Return a bfloat16 model with no storage. An embedding has a quarter of its values."""
    rows = values // _WIDTH
    shapes = {"embedding": rows // 4}
    for start in range(rows // 4, rows, _LAYER_ROWS):
        shapes[f"layer{len(shapes)}"] = min(_LAYER_ROWS, rows - start)
    return {
        name: torch.empty(height, _WIDTH, dtype=torch.bfloat16, device="meta")
        for name, height in shapes.items()
    }


def run(folder: Path, values: int, privacy: ft.Privacy | None = None) -> Measured:
    """Run a round, and raise unless it gives the plain mean. Under privacy it is only noisy."""
    options: dict[str, Any] = {"privacy": privacy, "updates": "models", "max_clients": CLIENTS}
    with Cluster(folder, template(values), CLIENTS, servers=SERVERS, **options) as cluster:
        parties = {f"client {index}": (index, cluster.client(index)) for index in range(CLIENTS)}
        pipes = {}
        for name, party in {**parties, "coordinator": (None, cluster.coordinator)}.items():
            pipes[name], theirs = CONTEXT.Pipe()
            cluster.processes[name] = CONTEXT.Process(target=_party, args=(theirs, values, *party))
            cluster.processes[name].start()
        for pipe in pipes.values():
            pipe.recv()
        idle = {name: reset_peak(each.pid) for name, each in cluster.processes.items()}
        for pipe in pipes.values():
            pipe.send("go")
        seconds = pipes["coordinator"].recv()
        memory = {name: resident_peak(cluster.processes[name].pid) - idle[name] for name in idle}
        pipes["coordinator"].send("check")
        if (error := pipes["coordinator"].recv()) > 1 and privacy is None:
            raise RuntimeError(f"the mean is off by {error:.3g} times what rounding explains")
        return Measured(cluster.job, seconds, memory)


def _party(
    pipe: Connection, values: int, index: int | None, party: RemoteClient | Coordinator
) -> None:
    torch.set_num_threads(1)
    model = torch.nn.ParameterDict(
        {name: torch.empty_like(each, device="cpu") for name, each in template(values).items()}
    ).requires_grad_(False)
    for block, start in _blocks(model.state_dict()):
        block.copy_(start)
    if isinstance(party, RemoteClient):
        party.join()
    pipe.send("idle")
    pipe.recv()
    if isinstance(party, RemoteClient):
        assert index is not None
        for round_ in party.rounds():
            model.load_state_dict(round_.model)
            for tensor in model.values():
                _train(tensor, index)
            party.submit(round_, model.state_dict(), weight=index + 1)
        return
    began = time.perf_counter()
    model.load_state_dict(party.run_round(model.state_dict(), deadline=3600).mean)
    pipe.send(time.perf_counter() - began)
    pipe.recv()
    pipe.send(max(_error(*each) for each in _blocks(model.state_dict())))


def _blocks(model: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each block of a model, and the values that it starts from. No two have the same."""
    pattern = torch.randn(2 * _BLOCK, generator=torch.Generator().manual_seed(0)).bfloat16()
    blocks = (block for tensor in model.values() for block in tensor.view(-1).split(_BLOCK))
    for number, block in enumerate(blocks):
        yield block, pattern[number:][: len(block)]


def _train(tensor: Tensor, client: int) -> Tensor:
    return tensor.add_((-1) ** client * 0.05 * (client + 1))


def _error(mean: Tensor, start: Tensor) -> float:
    """Return the largest error, in units of half a step of the encoding and of bfloat16."""
    weights = range(1, CLIENTS + 1)
    terms = (_train(start.clone(), weight - 1).double() * weight for weight in weights)
    exact = sum(terms, torch.zeros(())) / sum(weights)
    return float(((mean - exact).abs() / (2.0**-25 + exact.abs() * 2.0**-8 * 1.001)).max())
