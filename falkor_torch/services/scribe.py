"""Does all work on a ledger in one thread, and groups the commits."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

from falkor_torch.aggregation import Upload
from falkor_torch.errors import StoreError
from falkor_torch.services.ledger import ChildSum, Ledger

T = TypeVar("T")


class Scribe:
    """Work happens in the order in which it is asked for, even if its asker gives up."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._thread = ThreadPoolExecutor(1)
        self._waiting: deque[tuple[Upload | ChildSum, Future[None]]] = deque()

    async def do(self, work: Callable[..., T], *arguments: object) -> T:
        """Call a method of the ledger."""
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(work, *arguments)))

    async def add(self, item: Upload | ChildSum) -> None:
        """Return once the item is on the disk. All that arrive during a commit share the next."""
        outcome: Future[None] = Future()
        self._waiting.append((item, outcome))
        self._thread.submit(self._commit_waiting)
        await asyncio.shield(asyncio.wrap_future(outcome))

    async def recover(self) -> None:
        """Read the sum back if a commit has failed, and otherwise wait for no other work."""
        if not self.ledger.is_loaded:
            await self.do(self.ledger.recover)

    def _commit_waiting(self) -> None:
        group = [self._waiting.popleft() for _ in range(len(self._waiting))]
        errors: list[Exception | None]
        try:
            errors = [*self.ledger.add([item for item, _ in group])] if group else []
        except Exception as error:
            errors = [error] * len(group)
            with contextlib.suppress(StoreError):  # the next use tries again
                self.ledger.recover()
        for (_, outcome), refusal in zip(group, errors, strict=True):
            if refusal is None:
                outcome.set_result(None)
            else:
                outcome.set_exception(refusal)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown()
        self.ledger.close()
