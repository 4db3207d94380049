"""Keeps a tree within `max_clients`, when a round admits more clients than that.

A leaf stores an upload only once the root has given it a place for it. So no parent has to refuse
a sum for its size. Another leaf may yet give a place back, so a client that finds none is told to
ask again. A round that really is full gets closed by the root.

A silent leaf keeps its places, as it may come back with an acknowledged upload in each.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeAlias

from falkor_torch.aggregation import Upload
from falkor_torch.errors import FalkorError, NetworkError
from falkor_torch.network.refusals import BusyError, GoneError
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

    def __init__(self, station: Station, allot: Allot, book_return: Callable[[], float]) -> None:
        self._station = station
        self._allot = allot
        self._book_return = book_return
        self._waiting: list[_Waiting] = []
        self._serial = 0
        self._settled = NO_ROUND  # the round in which the root is known to hold no empty place
        self._crowded = NO_ROUND  # the round in which the root last had no place to spare

    def check_room(self) -> None:
        """Spare a client the sending of an upload that would find no place."""
        if self._crowded == self._station.plan.number:
            raise self._no_place()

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
            await station.until(lambda: self._waiting or self._has_to_ask())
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
        if held > station.ledger.clients:
            return
        if self._crowded == number:
            await asyncio.sleep(HEARTBEAT_SECONDS)
        else:
            self._settled = number

    async def _store(self, waiting: _Waiting, has_place: bool) -> None:
        number = waiting.upload.round.number
        try:
            self._station.check_open(number)
            if not has_place:
                raise self._no_place()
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
                self._crowded = number if held.are_all_taken else NO_ROUND
                return held.count

    def _no_place(self) -> BusyError:
        seconds = HEARTBEAT_SECONDS + self._book_return()
        return BusyError("every place in the round is taken just now; try again", seconds)

    def _are_scarce(self) -> bool:
        plan, me = self._station.plan, self._station.id
        return len(plan.clients) > self._station.job.max_clients and plan.is_leaf(me)

    def _has_to_ask(self) -> bool:
        """Whether there may be a place to give back, or one that another leaf has freed."""
        station = self._station
        unsettled = self._settled != station.plan.number
        return unsettled and station.is_open and station.in_touch and self._are_scarce()
