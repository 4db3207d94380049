"""A grid of simulations, each checked against the true sum."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeAlias

import torch

from falkor_torch.errors import ArgumentError, FalkorError, IntegrityError, ProtocolError
from falkor_torch.schemes import Protocol, Setting
from falkor_torch.schemes.setting import DEFAULT_RATE
from falkor_torch.simulator.links import Network
from falkor_torch.simulator.report import Cost
from falkor_torch.simulator.scenario import implied_dropout_rate
from falkor_torch.simulator.virtual import simulate

OK = "ok"
WRONG = "wrong sum"

Row: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Point:
    """One place in a grid. The fields are those of a sweep file."""

    protocol: str
    clients: int
    length: int
    active_server: bool = False
    corrupt_rate: float = DEFAULT_RATE
    dropout_rate: float = DEFAULT_RATE
    dropped: float = 0.0
    rounds: int = 1
    latency_ms: float = 0.0
    client_mbps: float = math.inf
    server_mbps: float = math.inf
    deadline_ms: float = math.inf
    overhead_ms: float = 0.0

    @property
    def dropouts(self) -> int:
        """How many clients vanish."""
        return int(round(self.dropped * self.clients, 6))


_COSTS = [each.name for each in fields(Cost)]
COLUMNS = [
    *(each.name for each in fields(Point)),
    *("repeat", "outcome", "counted", "error_bound", "amortised_seconds"),
    *_COSTS,
    *(f"setup_{name}" for name in _COSTS),
]


@dataclass(frozen=True)
class Sweep:
    """Every combination of some values.

    Attributes:
        axes: The values of each field of `Point` that is given.
        protocols: By the names that `axes` uses.
        exclude: A point that has all the values of one of these is left out.
        latencies: Measured one-way seconds, to which `latency_ms` is added.
        latency_table: The file that they came from.
    """

    axes: Mapping[str, Sequence[Any]]
    protocols: Mapping[str, type[Protocol]]
    repeats: int = 1
    exclude: Sequence[Mapping[str, Sequence[Any]]] = ()
    latencies: Sequence[float] = (0.0,)
    latency_table: Path | None = None

    @property
    def varied(self) -> list[str]:
        """The fields that have more than one value."""
        return [name for name, values in self.axes.items() if len(values) > 1]

    def points(self) -> list[Point]:
        """List the grid, without the forms that a protocol does not have."""
        grid = map(self._point, itertools.product(*self.axes.values()))
        return [
            point
            for point in grid
            if (self.protocols[point.protocol].has_active_form or not point.active_server)
            and not any(
                all(getattr(point, name) in values for name, values in rule.items())
                for rule in self.exclude
            )
        ]

    def shortened(self) -> "Sweep":
        """Keep one repeat, and the first two values of each field but the protocol."""
        axes = {name: v if name == "protocol" else v[:2] for name, v in self.axes.items()}
        return replace(self, axes=axes, repeats=1)

    def run(self) -> Iterator[Row]:
        """Yield a row of `COLUMNS` for each repeat of each point. One that fails has no costs."""
        points = self.points()
        for name, active in {(point.protocol, point.active_server) for point in points}:
            with suppress(FalkorError):  # the first call of anything is slow
                self._measure(Point(name, 4, 1, active), 0)
        for point, repeat in itertools.product(points, range(self.repeats)):
            try:
                figures = self._measure(point, repeat)
            except ProtocolError as error:
                figures = {"outcome": f"aborted: {error}"}
            except IntegrityError:
                figures = {"outcome": WRONG}
            except ArgumentError as error:
                figures = {"outcome": f"refused: {error}"}
            yield {**asdict(point), "repeat": repeat, **figures}

    def _point(self, values: Sequence[Any]) -> Point:
        point = Point(**dict(zip(self.axes, values, strict=True)))
        if "dropout_rate" in self.axes:
            return point
        return replace(point, dropout_rate=implied_dropout_rate(point.dropouts, point.clients))

    def _measure(self, point: Point, repeat: int) -> Row:
        shared = {
            name: getattr(point, name)
            for name in ("active_server", "corrupt_rate", "dropout_rate", "rounds")
        }
        protocol = self.protocols[point.protocol](Setting(point.clients, point.length, **shared))
        chance, bound = torch.Generator().manual_seed(repeat), protocol.input_bound
        inputs = torch.randint(-bound, bound + 1, (point.clients, point.length), generator=chance)
        dropouts = point.dropouts * protocol.tolerates_dropouts
        report = simulate(
            lambda _: protocol,
            inputs,
            drop=torch.randperm(point.clients, generator=chance)[:dropouts].tolist(),
            network=self._network(point),
            seed=repeat,
            **shared,
        )
        truth = sum((inputs[client] for client in report.clients), inputs.new_zeros(()))
        right = report.sum.shape == truth.shape and bool(
            ((report.sum - truth).double().abs() <= report.error_bound).all()
        )
        return {
            "outcome": OK if right else WRONG,
            "counted": len(report.clients),
            **{name: getattr(report, name) for name in ("error_bound", "amortised_seconds")},
            **{name: getattr(report, name) for name in _COSTS},
            **{f"setup_{name}": value for name, value in asdict(report.setup).items()},
        }

    def _network(self, point: Point) -> Network:
        return Network(
            latency=[latency + point.latency_ms / 1000 for latency in self.latencies],
            client_bandwidth=point.client_mbps * 1e6,
            server_bandwidth=point.server_mbps * 1e6,
            deadline=point.deadline_ms / 1000 if point.deadline_ms < math.inf else None,
            overhead=point.overhead_ms / 1000,
        )
