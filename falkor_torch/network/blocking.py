"""Calls coroutines from plain code."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def new_loop() -> asyncio.AbstractEventLoop:
    """Return a loop that does not log asyncio's closing a socket twice, when a write is cut."""

    def report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        is_closing = "._call_connection_lost(" in context["message"]
        if not (is_closing and isinstance(context.get("exception"), AttributeError)):
            loop.default_exception_handler(context)

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(report)
    return loop


def run(coroutine: Coroutine[object, None, T]) -> T:
    """Do as `asyncio.run` does, on such a loop."""
    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(coroutine)


def block_on(coroutine: Coroutine[object, None, T]) -> T:
    """Run on a loop in another thread, as this one may have its own, as in a notebook."""
    loop = new_loop()
    task = loop.create_task(coroutine)
    ended = threading.Event()

    def run_task() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            ended.set()

    threading.Thread(target=run_task, daemon=True).start()
    try:
        ended.wait()
    except BaseException:  # such as Ctrl-C
        if not task.done():
            loop.call_soon_threadsafe(task.cancel)
        raise
    return task.result()
