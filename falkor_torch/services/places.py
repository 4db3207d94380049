"""Keeps a tree within `max_clients`, when a round admits more clients than that.

A leaf stores an upload only once the root has given it a place for it. So no parent has to refuse
a sum for its size, and no leaf is full while the round has room.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeAlias

from falkor_torch.aggregation import Upload
from falkor_torch.errors import FalkorError, NetworkError
from falkor_torch.network.refusals import GoneError
from falkor_torch.services.ledger import round_is_full
from falkor_torch.services.logs import Complaints
from falkor_torch.services.notices import NO_ROUND, Places
from falkor_torch.services.station import ALIVE_SECONDS, HEARTBEAT_SECONDS, Station

# Takes a round and a leaf, as `Ledger.allot` does.
Allot: TypeAlias = Callable[[int, bytes, Places], Awaitable[Places]]


class _Waiting(NamedTuple):
    upload: Upload
    outcome: asyncio.Future[None]


class LeafPlaces:
    """Asks once for all uploads that are waiting, and gives back the places that stay empty."""

    def __init__(self, station: Station, allot: Allot) -> None:
        self._station = station
        self._allot = allot
        self._waiting: list[_Waiting] = []
        self._serial = 0
        self._settled = NO_ROUND  # the round in which the root is known to hold no empty place

    async def add(self, upload: Upload) -> None:
        """Return once an upload is on the disk."""
        if upload.abstains or not self._are_scarce():
            await self._station.scribe.add(upload)
            return
        outcome = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiting(upload, outcome))
        self._station.announce()
        await asyncio.shield(outcome)

    async def keep(self) -> None:
        """Serve the waiting uploads, for as long as the process lives."""
        station, complaints = self._station, Complaints()
        while True:
            await station.until(lambda: self._waiting or self._may_hold_too_many())
            number, group, self._waiting = station.plan.number, self._waiting, []
            try:
                await self._place(number, group)
            except FalkorError as error:
                for waiting in group:
                    waiting.outcome.set_exception(error)
                if not isinstance(error, GoneError):
                    complaints.make(error)
                if not group:
                    await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _place(self, number: int, group: list[_Waiting]) -> None:
        station, self._settled = self._station, NO_ROUND
        await station.scribe.recover()
        station.check_open(number)
        held = await self._hold(number, station.ledger.clients + len(group))
        room = held - station.ledger.clients
        await asyncio.gather(*(self._store(each, index < room) for index, each in enumerate(group)))
        if held <= station.ledger.clients:
            self._settled = number

    async def _store(self, waiting: _Waiting, has_place: bool) -> None:
        number = waiting.upload.round.number
        try:
            self._station.check_open(number)
            if not has_place:
                raise round_is_full(number)
            await self._station.scribe.add(waiting.upload)
            waiting.outcome.set_result(None)
        except Exception as error:
            waiting.outcome.set_exception(error)

    async def _hold(self, number: int, count: int) -> int:
        while True:
            wanted = Places(serial=self._serial, count=count)
            try:
                async with asyncio.timeout(2 * ALIVE_SECONDS):
                    held = await self._allot(number, self._station.id, wanted)
            except GoneError:
                raise
            except (FalkorError, TimeoutError) as error:  # no fault of the client's, which retries
                cause = str(error) or "no answer"
                raise NetworkError(f"the root has given no place in the round: {cause}") from None
            self._serial = held.serial
            if held.count is not None:
                return held.count

    def _are_scarce(self) -> bool:
        plan, me = self._station.plan, self._station.id
        return len(plan.clients) > self._station.job.max_clients and plan.is_leaf(me)

    def _may_hold_too_many(self) -> bool:
        station = self._station
        unsettled = self._settled != station.plan.number
        return unsettled and station.is_open and station.in_touch and self._are_scarce()
