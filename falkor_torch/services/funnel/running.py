"""What the parts of a running funnel share: its state, its store, and ways to wait for both."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from falkor_torch.aggregation.cohort import MEMBER_BYTES
from falkor_torch.aggregation.needs import LEAST_STAGED, needs_of
from falkor_torch.errors import StoreError
from falkor_torch.network.retries import FaultLog, retry
from falkor_torch.services import sizes
from falkor_torch.services.config import FunnelConfig
from falkor_torch.services.funnel.checked_files import CheckedFiles
from falkor_torch.services.funnel.children import WATCH_SECONDS
from falkor_torch.services.funnel.committer import GroupCommitter
from falkor_torch.services.funnel.events import Counted, Event, Opened
from falkor_torch.services.funnel.state import FunnelState, sender_of
from falkor_torch.services.funnel.store import FunnelStore, ends_round
from falkor_torch.services.logs import log
from falkor_torch.services.messages import Phase
from falkor_torch.services.staging import Staging
from falkor_torch.services.vector_bodies import tail_offset
from falkor_torch.storage import space
from falkor_torch.storage.blobs import DamagedError, FileBlob

T = TypeVar("T")

_TERMS_TO_MERGE = 16  # so a merge writes a sixteenth as much as the uploads did
_MOST_TERMS_IN_A_MERGE = 64


class RunningFunnel:
    """Only its event loop may use it.

    Attributes:
        uploads: Where uploads and children's sums arrive.
        damage: What is wrong with the words of the latest round, if anything is known to be.
        setback: Why the last try to take a child's sum failed, if it did.
    """

    def __init__(self, config: FunnelConfig, store: FunnelStore) -> None:
        self.config, self.job, self.store = config, config.job, store
        self.state = FunnelState(
            config.job,
            config.identity.id,
            store.history,
            is_root=config.parent is None,
            patience=config.patience_seconds,
            clock=time.monotonic,
        )
        self.committer = GroupCommitter(self.state, store, self._after_commit)
        self.uploads = Staging(
            store.uploads, self.job.words, self._staging_room, self._ask_for_room, store.unmerged
        )
        self.files = CheckedFiles()
        self.damage: DamagedError | None = None
        self.setback = ""
        self._vector_bytes = tail_offset(self.job.words)
        self._staging_limit = self._measure_staging_limit()
        self._section_thread = ThreadPoolExecutor(1)
        self._wants_room = False
        self._shown = self._stage_of_round()
        self._news, self._turn = asyncio.Event(), asyncio.Event()

    def on_sections(self, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        """Run in the one thread for such work, as each thread keeps memory that it has used."""
        return asyncio.get_running_loop().run_in_executor(self._section_thread, work, *arguments)

    def announce(self) -> None:
        """Wake all who are in `until`."""
        self._news.set()
        self._news = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on anything here."""
        while not condition():
            await self._news.wait()

    async def until_turn(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on the round and its phase alone, which uploads do not wake."""
        while not condition():
            await self._turn.wait()

    def check_intact(self) -> None:
        """Refuse to add to a sum that is lost."""
        if self.damage is not None:
            raise DamagedError(str(self.damage))

    def check_disk(self, model_bytes: int | None = None) -> None:
        """Raise `StoreError` if the disk is too small for a round with a model of that size."""
        folder = self.store.folder
        space.check_space(folder, self._disk_needed(model_bytes), reusable=[folder])

    async def count(self, number: int, event: Counted) -> None:
        """Return once a whole upload or sum is on the disk, and in this funnel's sum."""
        self.check_intact()
        if event.words is not None and not self.store.merges_at_once:
            await self.uploads.sync(sender_of(event), event.words)
        try:
            await self.committer.admit((number, event))
        except DamagedError as error:
            self.damage = error
            raise

    async def open_model(self, number: int) -> FileBlob:
        """Open the latest round's model, if it is whole."""
        self.state.check_round(number)
        cure = f"cancel round {number} if it is still running, and open another"
        try:
            return await self.files.open(self.store.model_file, self.state.plan.context, cure)
        finally:
            self.state.check_round(number)  # or the file was another round's

    async def fix_sum(self, number: int) -> None:
        """Wait for the children's sums, until the state takes no more.

        A child that cannot deliver falls silent, and is given up after the patience.
        """
        state = self.state
        while state.is_in(number, Phase.CLOSING):
            self.check_intact()  # or waiting would be in vain
            await self.committer.commit(state.fix_sum)
            names = ", ".join(sorted(child.hex() for child in state.owing))
            if state.is_fixed:
                if names:
                    log.warning("round %d goes on without the funnels %s", number, names)
                return
            state.detail = f"waiting for the sums of the funnels {names}{self.setback}"
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(WATCH_SECONDS):
                    await self.until(lambda: not state.owing)

    async def keep_merging(self) -> None:
        """Merge the sum's terms whenever they are many, or in the way of more."""
        while True:
            await self.until(self._should_merge)
            await retry(self._merge, FaultLog("uploads cannot be added up: ").note)

    def _should_merge(self) -> bool:
        terms = len(self.store.unmerged)
        is_due = terms >= _TERMS_TO_MERGE or (terms > 0 and self._wants_room)
        return is_due and not (self.state.is_fixed or self.damage)

    async def _merge(self) -> None:
        """Whoever reads a fixed sum opens its terms as it goes, so no merge may end after that."""
        state, store, plan = self.state, self.store, self.state.plan
        if not self._should_merge():
            return
        old, path = await self.committer.use_store(
            lambda: (store.sum(_MOST_TERMS_IN_A_MERGE), store.next_sum_file())
        )

        def is_wanted() -> bool:
            return state.plan is plan and not state.is_fixed

        def adopt() -> None:
            if merged is not None and is_wanted():
                store.adopt(merged, old)

        try:
            merged = await self.on_sections(old.write, path, is_wanted)
            await self.committer.use_store(adopt)
        except DamagedError as error:
            if is_wanted():  # or its files went with their round
                log.error("%s", error)
                self.damage = error
        self._wants_room = False
        self.announce()

    def _ask_for_room(self) -> None:
        self._wants_room = True
        self.announce()

    def _staging_room(self) -> int:
        return self._staging_limit - len(self.store.unmerged) * self._vector_bytes

    def _measure_staging_limit(self) -> int:
        """Take no more than half of the disk that the job could do without.

        After a restart, whatever is staged must still be able to finish.
        """
        cohort = sizes.round_terms(self.job) + MEMBER_BYTES * len(self.state.plan.clients)
        body, folder = self._vector_bytes + cohort, self.store.folder
        least = max(LEAST_STAGED * body, self.uploads.room_to_finish(body))
        spare = space.usable_space(folder, reusable=[folder]) - self._disk_needed(None)
        return max(least, min(int(self.config.limits.staging_gb * 1e9), least + spare // 2))

    def _disk_needed(self, model_bytes: int | None) -> int:
        return needs_of(self.job, model_bytes)["root" if self.state.is_root else "funnel"].disk

    def _after_commit(self, events: list[Event]) -> None:
        state = self.state
        for event in events:
            if ends_round(event):
                self.uploads.forget()
                self.damage, self.setback, self._wants_room = None, "", False
            if isinstance(event, Opened):
                with contextlib.suppress(StoreError):  # the last figure then stays
                    self._staging_limit = self._measure_staging_limit()
            elif isinstance(event, Counted) and event.words is not None:
                self.uploads.hand_over(sender_of(event))
        if self._shown != (stage := self._stage_of_round()):
            self._shown = stage
            if state.is_current and state.phase is not Phase.IDLE:
                detail = state.detail and f": {state.detail}"
                log.info("round %d is %s%s", state.plan.number, state.phase, detail)
            self._turn.set()
            self._turn = asyncio.Event()
        self.announce()

    def _stage_of_round(self) -> tuple[int, Phase, bool]:
        return self.state.plan.number, self.state.phase, self.state.is_current
