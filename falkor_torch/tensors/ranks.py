"""The links between the ranks that hold one model.

They are not encrypted, so they carry only text and the bytes of tensors: no key, and no pickle.
"""

from __future__ import annotations

import atexit
import json
import os
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from falkor_torch import errors, wire
from falkor_torch.errors import FalkorError, ProtocolError

TIMEOUT_SECONDS = 1800  # after which a silent rank counts as lost, as in torch's own groups

_known: weakref.WeakKeyDictionary[object, dict[tuple[int, ...], Ranks]]
_known = weakref.WeakKeyDictionary()  # by default group, so that links end with theirs
atexit.register(_known.clear)  # or gloo's threads may abort the exit


class Ranks:
    """Some of torch.distributed's ranks, by their global numbers. All make the same calls.

    The links are gloo's, also for GPUs, since NCCL ends a process that has lost a peer.

    Attributes:
        members: In ascending order.
        me: This process.
        first: The lowest, which acts for all where only one may.
    """

    def __init__(self, members: tuple[int, ...]) -> None:
        self.members, self.me, self.first = members, dist.get_rank(), members[0]
        self.is_first = self.me == self.first
        self._links: dist.ProcessGroupGloo | None = None
        self._loss = ""

    @classmethod
    def of(cls, members: Iterable[int]) -> Ranks:
        """Return the one object for some ranks, which connects when it is first used."""
        key = tuple(sorted(members))
        return _known.setdefault(dist.group.WORLD, {}).setdefault(key, cls(key))

    def agree(self, call: str, fault: BaseException | None = None) -> None:
        """Wait for all ranks. All raise if their calls differ, or if one has a fault.

        Every exchange starts so, or ranks that are out of step would take each other's bytes amiss.

        Args:
            call: What this rank wants, as words that can follow "wants to".
            fault: What has gone wrong on this rank.
        """
        try:
            said = self.exchange([call, None if fault is None else _described(fault)])
        except ProtocolError as loss:
            raise fault or loss from None
        for rank, (theirs, _) in said.items():
            if theirs != said[self.first][0]:
                raise ProtocolError(
                    f"the ranks are out of step: rank {self.first} wants to {said[self.first][0]}, "
                    f"but rank {rank} wants to {theirs}; make the same calls on every rank"
                )
        for rank, (_, described) in said.items():
            if described is not None:
                if fault is not None and (rank == self.me or not isinstance(fault, FalkorError)):
                    raise fault
                raise _error_of(rank, *described)

    def exchange(self, value: object) -> dict[int, Any]:
        """Return each rank's value, which travels as JSON, and only if they differ."""
        data = json.dumps(value).encode()
        heads = self._all_gather(len(data).to_bytes(8) + wire.sha256([data]))
        if len(set(heads)) == 1:
            return dict.fromkeys(self.members, json.loads(data))
        texts = self._all_gather(data.ljust(max(int.from_bytes(head[:8]) for head in heads)))
        return dict(zip(self.members, map(json.loads, texts), strict=True))

    def from_first(self, value: object) -> Any:  # noqa: ANN401
        """Return the first rank's value, as JSON has it."""
        data = json.dumps(value).encode()
        size = torch.tensor([len(data)], device="cpu")
        self.broadcast(size, self.first)
        text = _tensor_of(data if self.is_first else bytes(int(size)))
        self.broadcast(text, self.first)
        return json.loads(bytes(wire.bytes_of(text)))

    def broadcast(self, vector: Tensor, source: int) -> None:
        """Fill a contiguous CPU vector with that of one rank."""
        self._wait(lambda links: links.broadcast(_raw(vector), self.members.index(source)))

    def move(self, vector: Tensor, source: int, target: int) -> None:
        """Do the same for one rank alone. Ranks that are neither have nothing to do."""
        if self.me == source != target:
            self._wait(lambda links: links.send([_raw(vector)], self.members.index(target), 0))
        elif self.me == target != source:
            self._wait(lambda links: links.recv([_raw(vector)], self.members.index(source), 0))

    def close(self, cause: str = "an exchange broke off") -> None:
        """Give up in the middle of an exchange. The others then fail, and do not wait."""
        self._links = None
        self._loss = self._loss or (
            f"a rank has died or cannot be reached; see its log, and restart every rank ({cause})"
        )

    def _all_gather(self, data: bytes) -> list[bytes]:
        own = _tensor_of(data)
        each = [torch.empty_like(own) for _ in self.members]
        self._wait(lambda links: links.allgather([each], [own]))
        return [bytes(wire.bytes_of(theirs)) for theirs in each]

    def _wait(self, start: Callable[[Any], dist.Work]) -> None:
        if not self._loss:
            try:
                self._links = self._links or self._connect()
                start(self._links).wait()
                return
            except RuntimeError as error:
                self.close(f"torch.distributed says: {error}")
        raise ProtocolError(self._loss)

    def _connect(self) -> dist.ProcessGroupGloo:
        """Not by `new_group`, which needs all other ranks too, or upsets their later groups."""
        assert dist.group.WORLD is not None
        store, size = dist.group.WORLD.get_group_store(), len(self.members)
        # torchrun's store outlives its workers and their groups, so no name may be used twice.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        name = f"falkor_torch/{restarts}/{wire.sha256([str(self.members).encode()]).hex()}"
        earlier = (store.add(name, 1) - 1) // size
        store = dist.PrefixStore(f"{name}/{earlier}", store)  # type: ignore[attr-defined]
        timeout = timedelta(seconds=TIMEOUT_SECONDS)
        return dist.ProcessGroupGloo(store, self.members.index(self.me), size, timeout)


def _raw(vector: Tensor) -> Tensor:
    return vector.view(torch.uint8)  # gloo knows few dtypes


def _tensor_of(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _described(fault: BaseException) -> tuple[str, str]:
    """Only our own errors are known to show no secret."""
    if not isinstance(fault, FalkorError):
        return ProtocolError.__name__, f"it failed with {type(fault).__name__}; see its log"
    kind = next(each for each in type(fault).__mro__ if each.__module__ == errors.__name__)
    return kind.__name__, str(fault)


def _error_of(rank: int, name: str, text: str) -> FalkorError:
    kind = getattr(errors, name, None)
    is_ours = isinstance(kind, type) and issubclass(kind, FalkorError)
    return (kind if kind and is_ours else ProtocolError)(f"on rank {rank}: {text}")
