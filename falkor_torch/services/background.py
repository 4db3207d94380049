"""Work that outlasts the request that starts it."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Generic, TypeVar

from falkor_torch.network.refusals import BusyError, GoneError
from falkor_torch.network.service import Call

T = TypeVar("T")


class BackgroundTask(Generic[T]):
    """One piece of work at a time, known by a name. A new one displaces the last.

    Its result stays until then, for a caller whose download breaks off. A failure is told once.
    """

    def __init__(self) -> None:
        self._name = ""
        self._task: asyncio.Task[T] | None = None

    def start(self, name: str, work: Callable[[], Coroutine[object, None, T]]) -> None:
        """Begin work, unless that of this name has begun."""
        if self._task is not None:
            if name == self._name:
                return
            self._task.cancel()
        self._name, self._task = name, asyncio.create_task(work())
        # Nobody may come for the outcome, and asyncio would log that as a fault.
        self._task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def collect(self, name: str, call: Call) -> T:
        """Hand over the outcome, or tell the caller to ask again."""
        task = self._task if name == self._name else None
        if task is None:
            raise GoneError("the server has restarted, or has been given other work")
        if not task.done():
            async with call.waiting("the server is still working"):
                await asyncio.wait([task])
        if task.cancelled():
            raise BusyError("the server has been given other work")
        if task.exception() and task is self._task:
            self._task = None
        return task.result()
