"""Takes a funnel's decisions to its store, one at a time, and only then to its state."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from falkor_torch.errors import FalkorError
from falkor_torch.services.funnel.events import Event
from falkor_torch.services.funnel.state import Arrival, FunnelState
from falkor_torch.services.funnel.store import FunnelStore

T = TypeVar("T")


class GroupCommitter:
    """Work happens in the order in which it is asked for, even if its asker gives up.

    `on_commit` is given the events of each decision, once they are applied.
    """

    def __init__(
        self, state: FunnelState, store: FunnelStore, on_commit: Callable[[list[Event]], None]
    ) -> None:
        self._state = state
        self._store = store
        self._on_commit = on_commit
        self._lock = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1)
        self._waiting: list[Arrival] = []
        self._next_group: asyncio.Task[list[FalkorError | None]] | None = None
        self._running: set[asyncio.Task[object]] = set()

    async def commit(self, decide: Callable[[], list[Event]]) -> None:
        """Make a decision, and return once it is on the disk."""
        await self.commit_and_reply(lambda: (decide(), None))

    async def commit_and_reply(self, decide: Callable[[], tuple[list[Event], T]]) -> T:
        """Do the same for a decision that has a reply."""
        return await asyncio.shield(self._start(self._commit(decide)))

    async def admit(self, arrival: Arrival) -> None:
        """Return once an arrival is on the disk. All that come during a commit share the next."""
        if self._next_group is None:
            self._next_group = self._start(self._commit(self._admit_waiting))
        place = len(self._waiting)
        self._waiting.append(arrival)
        if refusal := (await asyncio.shield(self._next_group))[place]:
            raise refusal

    async def use_store(self, work: Callable[[], T]) -> T:
        """Do other work on the store, between two decisions."""

        async def use() -> T:
            async with self._lock:
                return await self._in_thread(work)

        return await asyncio.shield(self._start(use()))

    def close(self) -> None:
        """Wait for the write that is under way."""
        self._thread.shutdown()

    def _admit_waiting(self) -> tuple[list[Event], list[FalkorError | None]]:
        group, self._waiting, self._next_group = self._waiting, [], None
        return self._state.admit(group)

    async def _commit(self, decide: Callable[[], tuple[list[Event], T]]) -> T:
        applied: list[Event] = []
        async with self._lock:
            try:
                events, reply = decide()
                if events:
                    await self._in_thread(lambda: self._store.write(events))
                for event in events:
                    self._state.apply(event)
                applied = events
            finally:
                self._on_commit(applied)
        return reply

    def _in_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _start(self, work: Coroutine[object, None, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        task.add_done_callback(lambda task: task.cancelled() or task.exception())  # as collected
        return task
