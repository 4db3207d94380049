"""Calls coroutines from plain code."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import TypeVar

T = TypeVar("T")


def block_on(coroutine: Coroutine[object, None, T]) -> T:
    """Run on a loop in another thread, as this one may have its own, as in a notebook."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    ended = threading.Event()

    def run() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            ended.set()

    threading.Thread(target=run, daemon=True).start()
    try:
        ended.wait()
    except BaseException:  # such as Ctrl-C
        if not task.done():
            loop.call_soon_threadsafe(task.cancel)
        raise
    return task.result()
