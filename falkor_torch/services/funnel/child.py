"""A funnel with a parent: it follows the parent's rounds, and hands in its sum."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable

from torch import Tensor

from falkor_torch.errors import FalkorError, NetworkError, StoreError
from falkor_torch.network.refusals import BusyError, GoneError, is_transient
from falkor_torch.network.remote import Caller, Remote
from falkor_torch.network.retries import FaultLog, Patience, Policy, retry
from falkor_torch.network.transfers import Progress, Receiving, Sending
from falkor_torch.services import sizes
from falkor_torch.services.funnel.children import ALIVE_SECONDS, HEARTBEAT_SECONDS
from falkor_torch.services.funnel.running import RunningFunnel
from falkor_torch.services.logs import log
from falkor_torch.services.messages import Heartbeat, Node, Phase, Places, Plan, Status
from falkor_torch.services.tensor_files import digest_of
from falkor_torch.services.vector_bodies import VectorBody
from falkor_torch.storage import files
from falkor_torch.storage.blobs import Blob, DamagedError, FileBlob, scratch

_REPORT_GAP_SECONDS = 0.05


class ChildFunnel:
    """Its parent waits for as long as it reports.

    So it falls silent only when it cannot join the parent's round, has no room for the next, or can
    never deliver its sum.
    """

    def __init__(self, funnel: RunningFunnel, caller: Caller) -> None:
        config = funnel.config
        key = config.parent_key or funnel.job.coordinator
        assert key is not None
        assert config.parent is not None
        self._funnel, self._state = funnel, funnel.state
        self._parent = Remote(caller, "the parent", key, config.parent)
        address = str(config.address or config.listen)
        self._node = Node(id=funnel.state.id, parent=key.id, address=address)
        self._faults = FaultLog()
        self._cannot_follow = self._cannot_deliver = False
        self._refused_bytes = 0  # the size of a round that the store could not take
        self._seen = ""
        self._poll: asyncio.Timeout | None = None

    async def follow(self) -> None:
        """Keep this funnel in its parent's round and phase."""
        while True:
            await retry(self._take_news, self._note_trouble, longest_pause=HEARTBEAT_SECONDS / 2)

    async def report(self) -> None:
        """Tell the parent of every change below, and at least once a heartbeat."""
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(_REPORT_GAP_SECONDS)
                if self._cannot_follow or self._cannot_deliver or not await self._has_room():
                    continue
                report = self._report()
                # A report on a connection that has died unnoticed must not hold up the next.
                sending = group.create_task(self._send_report(report))
                await asyncio.wait([sending], timeout=ALIVE_SECONDS / 2)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        await self._funnel.until(functools.partial(self._differs_from, report))

    async def allot(self, number: int, leaf: bytes, wanted: Places) -> Places:
        """Pass a leaf's request for places on towards the root."""
        path, body = f"/rounds/{number}/places/{leaf.hex()}", [wanted.to_bytes()]
        return Places.from_bytes(await self._parent.request("POST", path, body, limit=sizes.SMALL))

    async def hand_in(self) -> None:
        """Send the sum of each round that is closing."""
        funnel, state = self._funnel, self._state
        while True:
            await funnel.until_turn(lambda: state.is_in(state.plan.number, Phase.CLOSING))
            number = state.plan.number
            async with asyncio.TaskGroup() as group:
                sending = group.create_task(self._send_sum(number))
                await funnel.until_turn(functools.partial(self._has_left, number))
                sending.cancel()
            self._cannot_deliver = False

    async def _take_news(self) -> None:
        state, commit = self._state, self._funnel.committer.commit
        try:
            status = await self._next_status()
        except FalkorError as error:
            self._cannot_follow |= not is_transient(error)
            raise
        try:
            await commit(lambda: state.follow(status))
            if state.should_join(status):
                await self._join(status)
                await commit(lambda: state.follow(status))
            files.discard(self._funnel.store.incoming.glob("*"))  # a model that came too late
        except (NetworkError, GoneError):  # the parent has been heard, so its link may mend
            raise
        except FalkorError:
            # Between rounds it reports, so that the root learns which it has seen.
            self._cannot_follow = status.phase.is_running
            raise
        self._seen, state.trouble, self._cannot_follow = status.mark, "", False

    def _note_trouble(self, error: FalkorError) -> None:
        if not isinstance(error, BusyError):
            self._seen, self._state.trouble = "", str(error)
            self._faults.note(error)

    async def _next_status(self) -> Status:
        try:
            async with asyncio.timeout(None) as self._poll:
                path = f"/status?seen={self._seen}"
                return Status.from_bytes(await self._parent.request("GET", path, limit=sizes.TREE))
        except TimeoutError:
            raise BusyError("the poll has brought no news") from None
        finally:
            self._poll = None

    def _expect_news(self) -> None:
        """A poll that does not bring it soon is on a connection that has died unnoticed."""
        if self._poll is not None and self._poll.when() is None:
            self._poll.reschedule(asyncio.get_running_loop().time() + ALIVE_SECONDS / 2)

    async def _join(self, status: Status) -> None:
        path = f"/rounds/{status.number}/plan"
        data = await self._fetch(Receiving(self._parent, path, scratch, sizes.CLIENTS))
        plan, size = Plan.from_bytes(data.view()), data.size
        needs_model = status.phase is Phase.OPEN and self._is_in(plan)
        try:
            if needs_model:
                size += plan.model_bytes
                await self._fetch_model(plan)
            await self._funnel.committer.commit(lambda: self._state.join(plan))
        except StoreError:
            self._refused_bytes = max(self._refused_bytes, size)
            raise
        if needs_model:  # a round that leaves this funnel out proves nothing
            self._refused_bytes = 0

    async def _fetch_model(self, plan: Plan) -> None:
        funnel, number = self._funnel, plan.number
        path = funnel.store.incoming / f"parent-{plan.context.hex()}"
        files.discard(set(path.parent.glob("*")) - {path})
        funnel.check_disk(plan.model_bytes)
        file, limit = FileBlob.open(path, writable=True), sizes.model(funnel.job)
        progress = Progress(f"the model of round {number}")
        await self._fetch(Receiving(self._parent, f"/rounds/{number}/model", file, limit, progress))
        if await asyncio.to_thread(digest_of, file) != plan.context:
            files.discard([path])
            raise NetworkError(f"what came is not the model of round {number}")
        await asyncio.to_thread(file.sync)
        funnel.files.vouch(file, plan.context)

    async def _fetch(self, transfer: Receiving) -> Blob:
        """Go on while it moves. Then the parent's status tells whether it is still wanted."""
        return await transfer.complete(Patience(ALIVE_SECONDS, transfer.arrived))

    async def _has_room(self) -> bool:
        funnel = self._funnel
        try:
            if not self._state.phase.is_running:
                funnel.check_disk(self._refused_bytes or None)
            if size := self._refused_bytes:
                await funnel.committer.use_store(lambda: funnel.store.check_writable(size))
                self._refused_bytes = 0
        except StoreError as error:
            self._faults.note(error)
            await asyncio.sleep(HEARTBEAT_SECONDS)
            return False
        return True

    async def _send_report(self, report: Heartbeat) -> None:
        state, sent = self._state, time.monotonic()
        try:
            body = [report.to_bytes()]
            mark = await self._parent.request("POST", "/reports", body, limit=sizes.SMALL)
        except BusyError:  # the round is not open there
            self._expect_news()
            return
        except FalkorError as error:
            self._faults.note(error)
            return
        if mark != self._seen.encode():
            self._expect_news()
        state.note_report_taken(sent)
        self._funnel.announce()
        if not state.trouble:
            self._faults.clear()

    async def _send_sum(self, number: int) -> None:
        """Offer the sum until the round moves on, as a parent may lose it with its store."""
        if not self._is_in(self._state.plan):
            return
        faults = FaultLog(f"the sum of round {number} has not been handed in: ")

        def bear(error: FalkorError) -> None:
            if not is_transient(error) or error is self._funnel.damage:
                raise error
            faults.note(error)

        try:
            await self._funnel.fix_sum(number)
            offer = await self._offer(number)
            while True:
                await offer(bear)
                await asyncio.sleep(ALIVE_SECONDS)
        except FalkorError as error:
            self._cannot_deliver = True
            log.error("the sum of round %d is refused for good: %s", number, error)

    async def _offer(self, number: int) -> Callable[[Policy], Awaitable[object]]:
        funnel, token = self._funnel, self._funnel.store.token.hex()
        cohort, total = await asyncio.to_thread(self._state.cohort), funnel.store.sum()
        if not cohort:
            path = f"/rounds/{number}/empty-sum?token={token}"
            return functools.partial(retry, functools.partial(self._parent.request, "PUT", path))

        loop = asyncio.get_running_loop()

        def note(error: DamagedError) -> None:
            # A read can outlast its round, whose files are then rightly gone.
            if self._state.is_in(number, Phase.CLOSING):
                funnel.damage = error

        def chunk(index: int) -> Tensor:
            try:
                return total.chunk(index)
            except DamagedError as error:
                loop.call_soon_threadsafe(note, error)
                raise

        body = VectorBody(total.sections, chunk, total.checksums, cohort.to_bytes())
        path = f"/rounds/{number}/sum?token={token}&cohort={cohort.digest.hex()}&size={body.size}"
        progress = Progress(f"the sum of round {number}")
        return Sending(self._parent, path, body.size, body.read, progress).complete

    def _report(self) -> Heartbeat:
        state, status = self._state, self._state.status()
        return Heartbeat(
            token=self._funnel.store.token,
            nodes=(self._node, *status.funnels),
            number=status.number,
            clients=status.clients,
            abstained=status.abstained,
            is_open=state.is_open,
            highest=state.highest,
        )

    def _is_in(self, plan: Plan) -> bool:
        return self._node.id in plan.children_of(self._node.parent)

    def _differs_from(self, report: Heartbeat) -> bool:
        return self._report() != report

    def _has_left(self, number: int) -> bool:
        return not self._state.is_in(number, Phase.CLOSING)
