"""Keeps a tree within `max_clients`, when a round admits more clients than that.

A leaf counts an upload only once the root has given it a place for it. So no parent has to refuse
a sum for its size. Another leaf may yet give a place back, so a client that finds none is told to
ask again. A round that really is full gets closed by the root.

A silent leaf keeps its places, as it may come back with an acknowledged upload in each.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeAlias

from falkor_torch.errors import FalkorError, NetworkError
from falkor_torch.network.refusals import GoneError
from falkor_torch.network.retries import FaultLog
from falkor_torch.services.funnel.children import ALIVE_SECONDS, HEARTBEAT_SECONDS
from falkor_torch.services.funnel.events import Counted
from falkor_torch.services.funnel.running import RunningFunnel
from falkor_torch.services.messages import NO_ROUND, Places

# Takes a round and a leaf, and brings the root's reply.
Allot: TypeAlias = Callable[[int, bytes, Places], Awaitable[Places]]


class _Waiting(NamedTuple):
    number: int
    upload: Counted
    outcome: asyncio.Future[None]


class LeafPlaces:
    """Asks once for all uploads that are waiting, and gives back the places that stay empty."""

    def __init__(self, funnel: RunningFunnel, allot: Allot) -> None:
        self._funnel = funnel
        self._state = funnel.state
        self._allot = allot
        self._waiting: list[_Waiting] = []
        self._settled = NO_ROUND  # the round in which the root is known to hold no empty place

    async def count(self, number: int, upload: Counted) -> None:
        """Do as `RunningFunnel.count` does, with a place if the round needs them."""
        if not self._state.needs_places:
            await self._funnel.count(number, upload)
            return
        outcome = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiting(number, upload, outcome))
        self._funnel.announce()
        await asyncio.shield(outcome)

    async def keep(self) -> None:
        """Serve the waiting uploads, for as long as the process lives."""
        faults = FaultLog()
        while True:
            await self._funnel.until(lambda: self._waiting or self._has_to_ask())
            number, group, self._waiting = self._state.plan.number, self._waiting, []
            try:
                await self._place(number, group)
            except FalkorError as error:
                for waiting in group:
                    waiting.outcome.set_exception(error)
                if not isinstance(error, GoneError):
                    faults.note(error)
                if not group:
                    await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _place(self, number: int, group: list[_Waiting]) -> None:
        state, self._settled = self._state, NO_ROUND
        state.check_open(number)
        await self._hold(number, len(state.members) + len(group))
        await asyncio.gather(*map(self._count, group))
        if state.places > len(state.members):
            return
        if state.is_crowded:
            await asyncio.sleep(HEARTBEAT_SECONDS)
        else:
            self._settled = number

    async def _count(self, waiting: _Waiting) -> None:
        try:
            await self._funnel.count(waiting.number, waiting.upload)
            waiting.outcome.set_result(None)
        except Exception as error:
            waiting.outcome.set_exception(error)

    async def _hold(self, number: int, count: int) -> None:
        state, reply = self._state, Places(serial=0, count=None)
        while reply.count is None:
            try:
                async with asyncio.timeout(2 * ALIVE_SECONDS):
                    reply = await self._allot(number, state.id, state.ask_places(count))
            except GoneError:
                raise
            except (FalkorError, TimeoutError) as error:  # no fault of the client's, which retries
                cause = str(error) or "no answer"
                raise NetworkError(f"the root has given no place in the round: {cause}") from None
            state.hear_places(number, reply)

    def _has_to_ask(self) -> bool:
        """Whether there may be a place to give back, or one that another leaf has freed."""
        state = self._state
        unsettled = self._settled != state.plan.number
        return unsettled and state.is_open and state.is_in_touch and state.needs_places
