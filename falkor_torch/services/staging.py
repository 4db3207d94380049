"""Bodies on their way in, in files that outlast a connection and the process.

Half an upload could not be taken out of a sum, so nothing is used before it is whole.
"""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import AsyncIterator, Callable, Collection
from pathlib import Path

from falkor_torch import wire
from falkor_torch.aggregation import Cohort
from falkor_torch.errors import IntegrityError, NetworkError, ProtocolError, StoreError
from falkor_torch.network.bodies import Pace
from falkor_torch.network.lines import Line
from falkor_torch.network.refusals import BusyError
from falkor_torch.network.service import Call
from falkor_torch.network.transfers import OFFSET_BYTES
from falkor_torch.services.routes import number_in
from falkor_torch.services.stage import Stage, Staged
from falkor_torch.services.vector_bodies import tail_offset
from falkor_torch.storage.blobs import FileBlob
from falkor_torch.storage.files import reporting_errors

_ABANDONED_SECONDS = 120  # after which a body goes, if its room is wanted
_HEX_ID = "[0-9a-f]" * 32


class _Turn:
    """The one request of a sender that may touch its stage."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.pace: Pace | None = None
        self.ended = asyncio.Event()


class Staging:
    """A folder with at most one body of each sender, which goes by a name.

    A body may grow only while all the rest of it would fit. So the furthest can always finish, and
    a slow sender holds no more room than it has filled. Slow ones that are not the furthest must
    also leave the room for a whole body, which a fast one may bring.

    Args:
        folder: It is made if need be, and what it holds is taken up again.
        words: How many each body starts with, before their checksums. With 0, nothing is checked.
        room: Returns how many bytes all bodies together may have just now.
        on_full: Is called when one has to wait for room.
        kept: Files in the folder that are no longer on their way.
    """

    def __init__(
        self,
        folder: Path,
        words: int = 0,
        room: Callable[[], float] = lambda: math.inf,
        on_full: Callable[[], None] = lambda: None,
        kept: Collection[Path] = (),
    ) -> None:
        self._folder = folder
        self._words = words
        self._room = room
        self._on_full = on_full
        self._turns: dict[bytes, _Turn] = {}
        self._stages: dict[bytes, Stage] = {}
        with reporting_errors(folder):
            folder.mkdir(mode=0o700, exist_ok=True)
            for path in set(folder.glob(f"{_HEX_ID}-*")).difference(kept):
                self.drop(sender := bytes.fromhex(path.name.partition("-")[0]))
                self._stages[sender] = Stage(path, words, path.stat().st_size)

    @property
    def size(self) -> int:
        """The bytes of all bodies that are on their way."""
        return sum(stage.claimed for stage in self._stages.values())

    def room_to_finish(self, size: int) -> int:
        """Return the room in which the furthest body could reach a size."""
        return self.size + size - self._furthest()

    def path_of(self, sender: bytes, name: str) -> Path:
        """Return where a body lies."""
        return self._folder / f"{sender.hex()}-{name}"

    async def offset(self, call: Call, name: str) -> list[wire.Buffer]:
        """Reply with how many bytes of the caller's body are here."""
        async with self._turn(call, name):
            stage = self._stage_of(call, name)
            return offset_reply(0 if stage is None else stage.size)

    @contextlib.asynccontextmanager
    async def receiving(
        self,
        call: Call,
        name: str,
        size: int,
        line: Line | None = None,
        check: Callable[[], object] = lambda: None,
    ) -> AsyncIterator[Staged]:
        """Take the rest of the caller's body, for as long as `check` does not raise.

        Inside the block it is whole, and may be taken over with `hand_over`. Otherwise it stays.
        """
        offset = number_in(call, "offset")
        if offset + call.size(size) != size:
            raise ProtocolError(
                f"this body has {size:,} bytes, not {offset + call.size(size):,}; "
                "use falkor_torch's client"
            )
        async with self._turn(call, name) as turn:
            check()
            stage = self._stage_from(call, name, offset)
            stage.claimed = offset
            self._check_room(stage, size)
            opening = functools.partial(stage.writer, offset, size)
            write = await asyncio.to_thread(opening) if offset else opening()

            def claim(more: int) -> None:
                check()
                stage.touched = time.monotonic()
                if turn.pace is not None and turn.pace.is_crawling:
                    stage.slowness.note()
                self._check_room(stage, size, more)
                stage.claimed += more

            async with call.arriving(size - offset, line) as (body, turn.pace):
                await body.pour(write, claim)
            check()
            self._check_whole(call.caller, stage, size)
            yield Staged(stage.path, stage.checksums)

    async def cohort_of(self, sender: bytes, staged: Staged, digest: bytes) -> Cohort:
        """Return the cohort that ends a sum's body, if it has the digest that was announced."""

        def read() -> Cohort | None:
            file, start = FileBlob.open(staged.path), tail_offset(self._words)
            with contextlib.suppress(ProtocolError):
                return Cohort.from_bytes(file.read(start, file.size - start))
            return None

        cohort = await asyncio.to_thread(read)
        if cohort is None or cohort.digest != digest:
            self.drop(sender)
            raise NetworkError("the sum's cohort was damaged here, so it wants all of it again")
        return cohort

    async def sync(self, sender: bytes, staged: Staged) -> None:
        """Put a whole body on the disk. After a failure, nobody knows what the file holds."""
        try:
            await asyncio.to_thread(lambda: FileBlob.open(staged.path).sync())
        except StoreError:
            self.drop(sender)
            raise

    def hand_over(self, sender: bytes) -> None:
        """Leave a sender's file to whoever has taken it over."""
        self._stages.pop(sender, None)

    def drop(self, sender: bytes) -> None:
        """Delete any body of a sender."""
        if stage := self._stages.pop(sender, None):
            with reporting_errors(self._folder):
                stage.path.unlink(missing_ok=True)

    def drop_abandoned(self, seconds: float) -> None:
        """Delete the bodies whose senders have been away for so long."""
        long_ago = time.monotonic() - seconds
        for sender, stage in list(self._stages.items()):
            if stage.touched > long_ago:
                continue
            if (turn := self._turns.get(sender)) is None:
                self.drop(sender)
            elif turn.pace is not None:  # on a dead connection, so it goes the next time
                turn.pace.interrupt("nothing has come for long, and its room is wanted")

    def forget(self) -> None:
        """Stop all senders, since someone else has emptied the folder."""
        self._stages.clear()
        for turn in self._turns.values():
            if turn.pace is not None:
                turn.pace.interrupt("its round has ended")

    @contextlib.asynccontextmanager
    async def _turn(self, call: Call, name: str) -> AsyncIterator[_Turn]:
        """A sender that asks again has given up on a connection that may seem alive here."""
        while other := self._turns.get(call.caller):
            if other.name != name:
                raise BusyError("another body of this sender is on its way in")
            if other.pace is not None:
                other.pace.interrupt("its sender has called again")
            async with call.waiting("this body is being stored", Line.UPLOAD):
                await other.ended.wait()
        turn = self._turns[call.caller] = _Turn(name)
        try:
            yield turn
        finally:
            del self._turns[call.caller]
            turn.ended.set()

    def _stage_of(self, call: Call, name: str) -> Stage | None:
        stage = self._stages.get(call.caller)
        if stage is None or stage.path != self.path_of(call.caller, name):
            return None
        stage.touched = time.monotonic()
        return stage

    def _stage_from(self, call: Call, name: str, offset: int) -> Stage:
        if offset == 0:
            self.drop(call.caller)
            self._stages[call.caller] = Stage(self.path_of(call.caller, name), self._words)
        stage = self._stage_of(call, name)
        if stage is None or stage.size != offset:
            raise Stage.misplaced(offset)
        return stage

    def _check_room(self, stage: Stage, size: int, more: int = 0) -> None:
        wanted = size - stage.claimed
        needed = self.size + wanted
        if stage.slowness and stage.claimed < self._furthest():
            needed = self.room_to_finish(size) + more + size
        if wanted > 0 and needed > self._room():
            self.drop_abandoned(_ABANDONED_SECONDS)
            self._on_full()
            raise BusyError("its room for uploads is full just now; try again", 1)

    def _furthest(self) -> int:
        return max((stage.claimed for stage in self._stages.values()), default=0)

    def _check_whole(self, sender: bytes, stage: Stage, size: int) -> None:
        if stage.size == size and stage.is_intact():
            return
        self.drop(sender)
        if stage.is_from_before or stage.size != size:  # as after a power cut
            raise NetworkError(
                "the start of the body was damaged here, so it wants all of it again"
            )
        raise IntegrityError("the words do not have their checksums; the sender's copy is damaged")


def offset_reply(size: int) -> list[wire.Buffer]:
    """Return the reply that tells a sender where to go on."""
    return [size.to_bytes(OFFSET_BYTES, "little")]
