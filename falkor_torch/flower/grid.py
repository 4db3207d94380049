"""Views of Flower's grid: one that hides the helpers, and one that streams replies."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator

from flwr.app import Message, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from typing_extensions import override

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5


class Mailbox:
    """Pulls the replies to some messages a few at a time, where Flower's grid would hold all."""

    def __init__(self, grid: Grid, batch: int) -> None:
        self._grid = grid
        self._batch = batch
        self.awaited: set[str] = set()

    def send(self, messages: Iterable[Message]) -> None:
        """Await the replies to these too."""
        if listed := list(messages):
            self.awaited.update(filter(None, self._grid.push_messages(listed)))

    def arrived(self) -> Iterator[Message]:
        """Yield the replies that are there now."""
        ids = list(self.awaited)
        for start in range(0, len(ids), self._batch):
            replies = list(self._grid.pull_messages(ids[start : start + self._batch]))
            self.awaited.difference_update(r.metadata.reply_to_message_id for r in replies)
            while replies:
                yield replies.pop()

    def replies(self, timeout: float | None) -> Iterator[Message]:
        """Yield replies until all have come, or the time is up."""
        for _ in polls(timeout):
            yield from self.arrived()
            if not self.awaited:
                return


def polls(timeout: float | None) -> Iterator[None]:
    """Yield at once, and then after ever longer pauses until the time is up."""
    start, pause = time.monotonic(), _SHORTEST_PAUSE
    yield
    while timeout is None or time.monotonic() - start < timeout:
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)
        yield


class _View(Grid):
    def __init__(self, grid: Grid) -> None:
        self._whole = grid

    @override
    def set_run(self, run: Run) -> None:
        self._whole.set_run(run)

    @property
    @override
    def run(self) -> Run:
        return self._whole.run

    @override
    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return self._whole.create_message(content, message_type, dst_node_id, group_id, ttl)

    @override
    def get_node_ids(self) -> Iterable[int]:
        return [node.node_id for node in self.get_nodes()]

    @override
    def get_nodes(self) -> Iterable[NodeInfo]:
        return self._whole.get_nodes()

    @override
    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self._whole.push_messages(messages)

    @override
    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._whole.pull_messages(message_ids)


class ClientsOnly(_View):
    """What the inner strategy samples from."""

    def __init__(self, grid: Grid, hidden: Collection[int]) -> None:
        super().__init__(grid)
        self._hidden = hidden

    @override
    def get_nodes(self) -> Iterable[NodeInfo]:
        return [node for node in self._whole.get_nodes() if node.node_id not in self._hidden]

    @override
    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return list(self._whole.send_and_receive(messages, timeout=timeout))


class Streaming(_View):
    """Its replies are pulled as they are read, `batch()` at a time."""

    def __init__(self, grid: Grid, batch: Callable[[], int]) -> None:
        super().__init__(grid)
        self._batch = batch

    @override
    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        mailbox = Mailbox(self._whole, self._batch())
        mailbox.send(messages)
        return mailbox.replies(timeout)
