"""The first rank works alone on a sharded model, and the others hand it the ranges it asks for.

A transfer that resumes reads again at times that no other rank could foresee. So the first rank
announces each read, and in between, that it is still alive.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from enum import IntEnum
from typing import TypeVar

import torch
from torch import Tensor
from typing_extensions import override

from falkor_torch.encoding.layout import readable
from falkor_torch.errors import EncodingError, ProtocolError
from falkor_torch.tensors import LazyTensor, Source
from falkor_torch.tensors.dtensors import is_dtensor
from falkor_torch.tensors.ranks import Ranks
from falkor_torch.tensors.sharded import ShardedTensor, agree_on

M = TypeVar("M")
T = TypeVar("T")

_HEARTBEAT_SECONDS = 1  # also how soon a waiting rank notices Ctrl-C


class _Order(IntEnum):
    WAIT = 0
    READ = 1
    LEAVE = 2


def on_first_rank(ranks: Ranks | None, call: str, work: Callable[[M], T], model: M) -> T | None:
    """Return `work(model)` on the first rank, and then None on the others. All raise if it does.

    Args:
        ranks: Those that make this call. With None, this process is alone.
        call: As for `Ranks.agree`.
        work: May read the model in any order and from any thread, for as long as it runs. If the
            ranks refuse the model, it gets that error when it first looks.
        model: Anything. Only its DTensors are looked at on the other ranks.
    """
    if ranks is None:
        return work(model)
    ranks.agree(call)
    entries = model if isinstance(model, Mapping) else {}
    dtensors = {name: tensor for name, tensor in entries.items() if is_dtensor(tensor)}
    try:
        sharded, refusal = list(agree_on(ranks, dtensors, readable).values()), None
    except EncodingError as error:
        sharded, refusal = [], error
    outcome = fault = None
    if ranks.is_first:
        with closing(_Leader(ranks, sharded)) as leader:
            seen = _SeenModel(entries, leader, refusal) if sharded or refusal else model
            try:
                outcome = work(seen)  # type: ignore[arg-type]
            except BaseException as error:
                fault = error
    else:
        _follow(ranks, sharded)
    ranks.agree(call, fault)
    return outcome


def _follow(ranks: Ranks, tensors: Sequence[ShardedTensor]) -> None:
    try:
        while _obey(ranks, tensors)[0] != _Order.LEAVE:
            pass
    except BaseException:
        ranks.close()
        raise


def _obey(
    ranks: Ranks, tensors: Sequence[ShardedTensor], given: Sequence[int] = (0, 0, 0, 0)
) -> tuple[int, Tensor]:
    """Carry out the order that is given on the first rank. Return it, with any range."""
    fields = torch.tensor(given, device="cpu")
    ranks.broadcast(fields, ranks.first)
    order, index, start, stop = fields.tolist()
    if order != _Order.READ:
        return order, fields[:0]
    return order, tensors[index].gather(start, stop, everywhere=False)


class _Leader:
    """The first rank's end, which threads may share."""

    def __init__(self, ranks: Ranks, tensors: Sequence[ShardedTensor]) -> None:
        self.tensors = tensors
        self._ranks = ranks
        self._lock = threading.Lock()
        self._has_left = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def order(self, order: _Order, index: int = 0, start: int = 0, stop: int = 0) -> Tensor:
        with self._lock:
            if self._has_left.is_set():  # a thread may outlive a transfer that was cancelled
                raise ProtocolError("the other ranks no longer wait for this one")
            if order == _Order.LEAVE:
                self._has_left.set()
            try:
                return _obey(self._ranks, self.tensors, (order, index, start, stop))[1]
            except BaseException:
                self._ranks.close()
                raise

    def close(self) -> None:
        with suppress(ProtocolError):  # the next exchange reports it
            self.order(_Order.LEAVE)

    def _beat(self) -> None:
        with suppress(ProtocolError):
            while not self._has_left.wait(_HEARTBEAT_SECONDS):
                self.order(_Order.WAIT)


class _OrderedTensor(LazyTensor):
    def __init__(self, leader: _Leader, index: int) -> None:
        super().__init__(leader.tensors[index].shape, leader.tensors[index].dtype)
        self._leader, self._index = leader, index

    @override
    def read(self, start: int, stop: int) -> Tensor:
        return self._leader.order(_Order.READ, self._index, start, stop)


class _SeenModel(Mapping[str, Source]):
    """The model as the work sees it.

    A refusal is raised from within the work, which may have an answer: under privacy, zeros.
    """

    def __init__(
        self, model: Mapping[str, Source], leader: _Leader, refusal: EncodingError | None
    ) -> None:
        ordered = {each.name: _OrderedTensor(leader, i) for i, each in enumerate(leader.tensors)}
        self._tensors = {**model, **ordered}
        self._metadata = getattr(model, "_metadata", {})
        self._refusal = refusal

    def _checked(self) -> dict[str, Source]:
        if self._refusal is not None:
            raise self._refusal
        return self._tensors

    @override
    def __getitem__(self, name: str) -> Source:
        return self._checked()[name]

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(self._checked())

    @override
    def __len__(self) -> int:
        return len(self._checked())
