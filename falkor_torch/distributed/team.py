"""Ranks that work for rank 0, for as long as a server lives."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from enum import IntEnum
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from falkor_torch import labels, ops, wire
from falkor_torch.distributed.links import reporting_loss, room_to_seal, seal, subkey, unseal_into
from falkor_torch.distributed.parts import Piece, pieces, zero_total
from falkor_torch.errors import ArgumentError, ProtocolError, check_type, checked_integer
from falkor_torch.ops.masks import IV_BYTES, KEY_BYTES, MaskSum, no_streams

_SHORTEST_SECRET = 16
_HEARTBEAT_SECONDS = 30
_STREAMS_IN_A_MESSAGE = 2**18


@contextmanager
def workers(
    device: ops.Device = "cpu", *, secret: bytes, timeout: int = 1800
) -> Iterator[MaskSum | None]:
    """Put torchrun's other ranks to work for rank 0, for as long as its `with` block lasts.

    Rank 0 gets a function to pass as `ft.Server(..., mask_sum=)`. The others compute their parts
    until rank 0 leaves the block, and only then enter theirs, with None. A process that torchrun
    did not start is a rank 0 that works alone.

    Args:
        device: Where this rank computes. Plain "cuda" is the GPU of its `LOCAL_RANK`.
        secret: 16 or more random bytes that every rank has. It protects the server's masks, so
            keep it as you do the server's identity, or derive it from that.
        timeout: Seconds after which a silent rank counts as lost. Time between rounds is unlimited.

    Raises:
        ProtocolError: A rank was lost, or has another secret.
    """
    check_type("secret", secret, bytes)
    if len(secret) < _SHORTEST_SECRET:
        raise ArgumentError(f"secret must have {_SHORTEST_SECRET} or more random bytes")
    timeout = checked_integer("timeout", timeout, 1, 10**6)
    device = ops.checked_device(device)
    if device == torch.device("cuda"):
        device = ops.checked_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
    ops.zero_words(0, device)  # compiles the kernels while no rank is waiting
    if not dist.is_initialized() and "RANK" not in os.environ:
        yield functools.partial(_work_alone, device)
        return
    with _gloo_group(timedelta(seconds=timeout)) as group:
        team = _Team(group, device, subkey(secret, labels.WORKERS))
        if dist.get_rank() == 0:
            with closing(_Leader(team, min(_HEARTBEAT_SECONDS, timeout / 4))) as leader:
                leader(*no_streams("cpu"), 0)  # a wrong secret shows now
                yield leader
            return
        team.follow()
    yield None


def _work_alone(device: torch.device, keys: Tensor, ivs: Tensor, n: int) -> Tensor:
    check_type("keys", keys, Tensor)
    if keys.device == device:
        return ops.mask_sum(keys, ivs, n)
    total = zero_total(keys, ivs, n)  # which may not fit on the device that computes
    keys, ivs = keys.to(device), ivs.to(device)
    for piece in pieces(len(total), 1):
        piece.add(total, 0, piece.part(0, keys, ivs))
    return total


class _Order(IntEnum):
    WAIT = 0
    SUM = 1
    LEAVE = 2


class _Team:
    """Rank 0 broadcasts an order. For a sum, the keys follow, and each piece's parts return."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, key: bytes) -> None:
        self._group = group
        self._device = device
        self._key = key

    def announce(self, order: _Order, streams: int = 0, n: int = 0) -> bytes:
        """Return a key for all that follows from this order, and from no other."""
        header = seal(torch.tensor([order, streams, n], device="cpu"), self._key)
        return self._key_of_order(self._broadcast(header))

    def lead(self, keys: Tensor, ivs: Tensor, total: Tensor) -> None:
        key, rows = self.announce(_Order.SUM, len(keys), len(total)), torch.cat([keys, ivs], 1)
        for message, message_key in _messages_of(rows, key):
            self._broadcast(seal(message, message_key))
        keys, ivs = self._streams(rows)
        for piece in pieces(len(total), self._group.size()):
            piece.add(total, 0, piece.part(0, keys, ivs))
            self._collect(piece, total, key)

    def follow(self) -> None:
        fields = torch.empty(3, dtype=torch.int64, device="cpu")
        while True:
            header = self._broadcast(room_to_seal(fields.nbytes))
            unseal_into(fields, header, self._key)
            order, streams, n = fields.tolist()
            if order == _Order.LEAVE:
                return
            if order == _Order.SUM:
                self._contribute(streams, n, self._key_of_order(header))

    def _contribute(self, streams: int, n: int, key: bytes) -> None:
        rows = torch.empty(streams, KEY_BYTES + IV_BYTES, dtype=torch.uint8, device="cpu")
        for message, message_key in _messages_of(rows, key):
            unseal_into(message, self._broadcast(room_to_seal(message.nbytes)), message_key)
        (keys, ivs), me = self._streams(rows), self._group.rank()
        for piece in pieces(n, self._group.size()):
            sealed = seal(piece.part(me, keys, ivs), piece.key(me, key))
            with reporting_loss():
                dist.send(sealed, 0, self._group)  # waits for rank 0, so no rank runs ahead

    def _collect(self, piece: Piece, total: Tensor, key: bytes) -> None:
        """Not by `gather`, which copies every part once more, and rank 0's own too."""
        parts = {rank: room_to_seal(piece.part_bytes) for rank in range(1, piece.ranks)}
        with reporting_loss():
            arrivals = [dist.irecv(part, rank, self._group) for rank, part in parts.items()]
            for arrival in arrivals:
                cast(dist.Work, arrival).wait()
        for rank, part in parts.items():
            piece.add_sealed(total, rank, part, key)

    def _key_of_order(self, header: Tensor) -> bytes:
        """The header's random nonce makes it a new key, even for an order that is repeated."""
        return subkey(self._key, bytes(wire.bytes_of(header)))

    def _streams(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        keys, ivs = rows.to(self._device).split([KEY_BYTES, IV_BYTES], 1)
        return keys.contiguous(), ivs.contiguous()  # once, and not again for each piece

    def _broadcast(self, data: Tensor) -> Tensor:
        with reporting_loss():
            dist.broadcast(data, 0, self._group)
        return data


def _messages_of(rows: Tensor, key: bytes) -> Iterator[tuple[Tensor, bytes]]:
    """Yield views of the clients' keys and IVs, each with the key that seals it."""
    for number, message in enumerate(rows.split(_STREAMS_IN_A_MESSAGE)):
        yield message, subkey(key, b"streams", number)


class _Leader:
    """Rank 0's end, which threads may share. Its heartbeat keeps idle links from timing out."""

    def __init__(self, team: _Team, heartbeat_seconds: float) -> None:
        self._team = team
        self._lock = threading.Lock()
        self._in_step = True
        self._closed = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, args=[heartbeat_seconds], daemon=True)
        self._heartbeat.start()

    def __call__(self, keys: Tensor, ivs: Tensor, n: int) -> Tensor:
        total = zero_total(keys, ivs, n)
        with self._turn():
            self._team.lead(keys, ivs, total)
        return total

    def close(self) -> None:
        self._closed.set()
        self._heartbeat.join()
        with suppress(ProtocolError), self._turn():
            self._team.announce(_Order.LEAVE)
        self._in_step = False

    def _beat(self, seconds: float) -> None:
        with suppress(ProtocolError):  # the next sum reports it
            while not self._closed.wait(seconds):
                with self._turn():
                    self._team.announce(_Order.WAIT)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """After an exchange that broke off, nobody knows what the others are waiting for."""
        with self._lock:
            if not self._in_step:
                raise ProtocolError("the workers were lost or released; restart every rank")
            self._in_step = False
            yield
            self._in_step = True


@contextmanager
def _gloo_group(timeout: timedelta) -> Iterator[dist.ProcessGroup]:
    """Also for GPUs: parts are sealed in host memory, and NCCL aborts a process on a lost peer."""
    is_first = not dist.is_initialized()
    with reporting_loss():
        if is_first:
            dist.init_process_group("gloo", timeout=timeout)
        group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))
    try:
        yield group
    finally:
        dist.destroy_process_group(None if is_first else group)
