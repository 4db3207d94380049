"""What Falkor and SecAgg+ each add to a round of Flower, with every node in this process."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod
from flwr.serverapp.strategy import FedAvg, Strategy
from torch import Tensor

import falkor_torch as ft
from benchmarks import secaggplus
from benchmarks.measure import Row, time_row
from benchmarks.parties import SERVERS, WEIGHT, resnet18
from falkor_torch.encoding import CompactEncoding
from falkor_torch.flower import FalkorStrategy, falkor_mod
from testbed.flower_nodes import Nodes, node_configs

CLIENTS = 10


class Seconds(NamedTuple):
    """A round's time, with and without Flower's serialisation of its messages."""

    whole: float
    computing: float


def run(quick: bool) -> Iterator[Row]:
    """Yield the rows."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    yield from _compare("ResNet-18", resnet18(), 1 if quick else 3, 5)
    yield from _compare("10,000 values", {"w": torch.randn(10_000)}, 3, None)


def _compare(
    name: str, model: Mapping[str, Tensor], repeats: int, target: float | None
) -> Iterator[Row]:
    arrays = [tensor.numpy() for tensor in model.values()]
    compact = ft.Encoding.compact(bound=8, max_weight=WEIGHT)
    with tempfile.TemporaryDirectory() as folder:
        rounds: list[Callable[[], tuple[Nodes, Callable[[], object]]]] = [
            lambda: _message_round(Path(folder), model, None),
            lambda: _message_round(Path(folder), model, ft.Encoding()),
            lambda: _message_round(Path(folder), model, compact),
            lambda: secaggplus.legacy_round(arrays, CLIENTS, WEIGHT, None),
            lambda: secaggplus.legacy_round(arrays, CLIENTS, WEIGHT, SERVERS),
        ]
        times = [[_time(*prepare()) for prepare in rounds] for _ in range(repeats)]
    plain, ours, ours_compact, legacy, theirs = (
        Seconds(*map(min, zip(*each, strict=True))) for each in zip(*times, strict=True)
    )
    name = f"Added to a Flower round of {CLIENTS} x {name}, vs SecAgg+"
    yield _added(name, ours.whole - plain.whole, theirs.whole - legacy.whole, target)
    yield _added(
        f"{name}: compact", ours_compact.whole - plain.whole, theirs.whole - legacy.whole, None
    )
    yield _added(
        f"{name}: less serialisation",
        ours.computing - plain.computing,
        theirs.computing - legacy.computing,
        None,
    )


def _added(name: str, ours: float, theirs: float, target: float | None) -> Row:
    """A round through Falkor can be quicker than a plain one, and then counts as adding 1 ms."""
    return time_row(name, max(ours, 1e-3), theirs, target)


def _time(grid: Nodes, one_round: Callable[[], object]) -> Seconds:
    start = time.perf_counter()
    one_round()
    whole = time.perf_counter() - start
    return Seconds(whole, whole - grid.serialising)


def _message_round(
    folder: Path, model: Mapping[str, Tensor], encoding: ft.Encoding | None
) -> tuple[Nodes, Callable[[], object]]:
    """Prepare a first round, so the time includes finding the helpers and enrolling."""
    mods: list[Mod] = [falkor_mod] if encoding else []
    app = ClientApp(mods=mods)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        metrics = MetricRecord({"num-examples": WEIGHT})
        return Message(
            RecordDict({"arrays": ArrayRecord(dict(model)), "metrics": metrics}), reply_to=message
        )

    clients, helpers = node_configs(folder, CLIENTS, SERVERS - 1)
    if isinstance(encoding, CompactEncoding):
        for config in clients:
            config.update({"falkor-bound": encoding.bound, "falkor-max-weight": WEIGHT})
    grid = Nodes(app, clients + helpers if encoding else clients)
    strategy: Strategy = FedAvg(fraction_evaluate=0)
    if encoding:
        strategy = FalkorStrategy(
            strategy, min_clients=CLIENTS, helpers=SERVERS - 1, encoding=encoding
        )
    initial = ArrayRecord(dict(model))

    def one_round() -> None:
        if 1 not in strategy.start(grid, initial, num_rounds=1).train_metrics_clientapp:
            raise AssertionError("the round failed")

    return grid, one_round
