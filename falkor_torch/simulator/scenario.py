"""A protocol, its inputs and its dropouts: what both drivers start from."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Self, TypeAlias, TypeVar

import torch
from torch import Tensor

from falkor_torch.errors import (
    ArgumentError,
    EncodingError,
    IntegrityError,
    ProtocolError,
    check_type,
    checked_integer,
)
from falkor_torch.parties import PartyId, Program, Send
from falkor_torch.schemes import INPUT, Member, Protocol, RoundProgram, Setting, Total
from falkor_torch.schemes.setting import DEFAULT_RATE
from falkor_torch.simulator.registry import PROTOCOLS

T = TypeVar("T")

Choice: TypeAlias = str | Callable[[Setting], Protocol]
Drops: TypeAlias = Iterable[int] | Mapping[int, str]

_HIGHEST_IMPLIED_RATE = 0.4


class Vanished(ProtocolError):  # noqa: N818
    """Ends a client that was told to drop out."""


@dataclass(frozen=True)
class Scenario:
    """A checked request. `drops` has the step before which each of some clients vanishes."""

    protocol: Protocol
    inputs: Tensor
    drops: Mapping[PartyId, str]

    @classmethod
    def of(
        cls,
        protocol: Choice,
        inputs: Tensor,
        drop: Drops,
        dropout_rate: float | None,
        **setting: Any,  # noqa: ANN401
    ) -> Self:
        """Check what `simulate` was given."""
        check_type("inputs", inputs, Tensor)
        if inputs.dtype != torch.int64 or inputs.dim() != 2:
            raise EncodingError(
                f"inputs must be int64[clients, length], not {inputs.dtype} of shape "
                f"{list(inputs.shape)}; scale and round floats first"
            )
        clients, length = inputs.shape
        drops = _steps_by_client(drop, clients)
        if dropout_rate is None:
            dropout_rate = implied_dropout_rate(len(drops), clients)
        built = _factory(protocol)(Setting(clients, length, dropout_rate=dropout_rate, **setting))
        lowest, highest = map(int, inputs.aminmax())
        if max(-lowest, highest) > built.input_bound:
            raise EncodingError(
                f"with {clients:,} clients, {type(built).__name__} takes inputs within "
                f"±{built.input_bound:,}, not {max(-lowest, highest):,}; scale them down"
            )
        return cls(built, inputs.cpu().contiguous(), drops)

    @property
    def parties(self) -> range:
        """The clients, then the servers."""
        return range(self.protocol.setting.clients + self.protocol.servers)

    def set_up(self, me: Member) -> Program[object]:
        """Return a party's program for the set-up."""
        if me.id >= me.setting.server:
            return self.protocol.set_up_server(me)
        return self._dropping(me.id, self.protocol.set_up_client(me))

    def round(self, me: Member) -> RoundProgram:
        """Return a party's program for a round."""
        if me.id >= me.setting.server:
            return self.protocol.server(me)
        return self._dropping(me.id, self.protocol.client(me, self.inputs[me.id]))

    def total(
        self, results: Iterable[Total | None], aborts: Mapping[PartyId, ProtocolError]
    ) -> Total:
        """Return the result of a round, or raise the abort that prevented it."""
        totals = [total for total in results if total is not None]
        if not totals:
            raise self._explain(aborts)
        if not all(torch.equal(total.sum, totals[0].sum) for total in totals):
            raise IntegrityError("the parties ended with different sums; run a new round")
        return totals[0]

    def check_all_dropped(self, aborts: Mapping[PartyId, ProtocolError]) -> None:
        """Refuse a step in `drops` that never came, which would pass for a recovery."""
        for client in self.drops.keys() - aborts.keys():
            raise ArgumentError(
                f"drop names the step {self.drops[client]!r}, which client {client} never "
                "reaches; a report's `steps` lists them"
            )

    def _dropping(self, client: PartyId, program: Program[T]) -> Program[T]:
        return _vanishing(program, self.drops[client]) if client in self.drops else program

    def _explain(self, aborts: Mapping[PartyId, ProtocolError]) -> ProtocolError:
        server = self.protocol.setting.server
        causes = {me: error for me, error in aborts.items() if not isinstance(error, Vanished)}
        if not causes:
            return ProtocolError("no party returned a sum")
        first = next(iter(causes))
        later = f"; then {causes[server]}" if first != server and server in causes else ""
        culprit = "" if first == server else f"party {first} gave up: "
        return ProtocolError(f"{culprit}{causes[first]}{later}")


def implied_dropout_rate(dropouts: int, clients: int) -> float:
    """Return the rate to size a protocol for, where only the number that vanish is given."""
    return max(DEFAULT_RATE, min(dropouts, int(_HIGHEST_IMPLIED_RATE * clients)) / max(clients, 1))


def _steps_by_client(drop: Drops, clients: int) -> dict[PartyId, str]:
    listed = drop.tolist() if isinstance(drop, Tensor) else drop
    check_type("drop", listed, Iterable)
    steps = list(listed.items() if isinstance(listed, Mapping) else zip(listed, repeat(INPUT)))
    if any(isinstance(client, bool) for client, _ in steps):
        raise ArgumentError("drop takes the indices of clients, not a mask of True and False")
    return {checked_integer("a client in drop", i, 0, clients - 1): step for i, step in steps}


def _factory(protocol: Choice) -> Callable[[Setting], Protocol]:
    if callable(protocol) and not inspect.isabstract(protocol):
        return protocol
    if not isinstance(protocol, str) or protocol not in PROTOCOLS:
        raise ArgumentError(
            f"the protocol must be a complete subclass of Protocol or one of "
            f"{', '.join(PROTOCOLS)}, not {protocol!r}"
        )
    return PROTOCOLS[protocol]


def _vanishing(program: Program[T], step: str) -> Program[T]:
    try:
        request = next(program)
        while not (isinstance(request, Send) and request.step == step):
            request = program.send((yield request))
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise Vanished(f"dropped out before the step {step!r}")
