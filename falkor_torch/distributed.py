"""One server's mask sum, spread over the processes that `torchrun` starts.

torch.distributed neither encrypts nor authenticates its links, so every key and every partial sum
that crosses one is sealed.
"""

import hashlib
import hmac
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from enum import IntEnum
from typing import TypeAlias, cast

import torch
import torch.distributed as dist
from torch import Tensor

from falkor_torch import ops
from falkor_torch.crypto import in_place
from falkor_torch.errors import ArgumentError, ProtocolError, check_type, checked_integer
from falkor_torch.ops.masks import IV_BYTES, KEY_BYTES

__all__ = ["MaskSum", "mask_sum", "workers"]

MaskSum: TypeAlias = Callable[[Tensor, Tensor, int], Tensor]

_MAX_WORDS = 2**32  # GCM seals up to 64 GB
_SHORTEST_RANGE = 4096  # words; below this, key schedules would be much of each rank's work
_SHORTEST_SECRET = 16
_HEARTBEAT_SECONDS = 30


def mask_sum(
    keys: Tensor, ivs: Tensor, n: int, *, group: dist.ProcessGroup | None = None
) -> Tensor:
    """Compute `ft.mask_sum` together. All ranks pass the same arguments, and all get the sum.

    The keys stay where they are, and the partial sums are sealed under a hash of them.

    Args:
        keys: uint8[C, 32], on the device that this rank computes on.
        ivs: uint8[C, 16], on the same device.
        n: How many words.
        group: By default, the one that `torch.distributed.init_process_group` made.

    Raises:
        ProtocolError: The ranks' arguments differ, or a rank was lost.
    """
    n = _checked_request(keys, ivs, n)
    if not dist.is_initialized():
        raise ArgumentError("call torch.distributed.init_process_group first, or use workers()")
    group = group or dist.group.WORLD
    link = keys.device if dist.get_backend(group) == "nccl" else torch.device("cpu")
    split = _Split(len(keys), n, dist.get_world_size(group))
    digest = hashlib.sha256(b"falkor/v1/distributed" + n.to_bytes(8))
    digest.update(torch.cat([keys, ivs], 1).cpu().numpy().data)
    key = digest.digest()

    def from_all(own: Tensor) -> list[Tensor]:
        each = [torch.empty_like(own, device=link) for _ in range(split.ranks)]
        with _reporting_loss():
            dist.all_gather(each, own.to(link), group)
        return [tensor.cpu() for tensor in each]

    agreed = torch.tensor(list(_subkey(key, b"agreed")), dtype=torch.uint8)
    if not all(torch.equal(theirs, agreed) for theirs in from_all(agreed)):
        raise ProtocolError("the ranks' keys, ivs or n differ; pass the same on every rank")
    own = split.sealed_part(dist.get_rank(group), keys, ivs, key)
    return split.join(from_all(own), key).to(keys.device)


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
        yield lambda keys, ivs, n: ops.mask_sum(keys.to(device), ivs.to(device), n).to(keys.device)
        return
    with _gloo_group(timedelta(seconds=timeout)) as group:
        team = _Team(group, device, _subkey(secret, b"falkor/v1/workers"))
        if dist.get_rank() == 0:
            with closing(_Leader(team, min(_HEARTBEAT_SECONDS, timeout / 4))) as leader:
                no_keys = torch.empty(0, KEY_BYTES, dtype=torch.uint8, device="cpu")
                leader(no_keys, no_keys[:, :IV_BYTES], 0)  # a wrong secret shows now
                yield leader
            return
        team.follow()
    yield None


@dataclass(frozen=True)
class _Split:
    """Who computes what: a range of a long sum, or some of the streams of a short one."""

    streams: int
    n: int
    ranks: int

    def words(self, rank: int) -> slice:
        return self._portion(self.n, rank) if self._by_range else slice(0, self.n)

    def sealed_part(self, rank: int, keys: Tensor, ivs: Tensor, key: bytes) -> Tensor:
        """Every rank's part has one size, as collectives require."""
        rows = slice(None) if self._by_range else self._portion(self.streams, rank)
        start, size = self.words(rank).start, self.words(0).stop
        part = ops.mask_sum(keys[rows], ivs[rows], size, offset=start)
        return _sealed(part, _subkey(key, rank.to_bytes(8)))

    def join(self, parts: list[Tensor], key: bytes) -> Tensor:
        total = ops.zero_words(self.n, "cpu")
        for rank, part in enumerate(parts):
            place = total[self.words(rank)]
            place += _opened(part, _subkey(key, rank.to_bytes(8))).view(torch.int64)[: len(place)]
        return total

    @property
    def _by_range(self) -> bool:
        return self.n >= _SHORTEST_RANGE * self.ranks

    def _portion(self, count: int, rank: int) -> slice:
        size = -(-count // self.ranks)
        return slice(rank * size, (rank + 1) * size)


class _Order(IntEnum):
    WAIT = 0
    SUM = 1
    LEAVE = 2


class _Team:
    """Rank 0 broadcasts an order. For a sum, the keys follow, and the parts come back."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, key: bytes) -> None:
        self._group = group
        self._device = device
        self._key = key

    def announce(self, order: _Order, streams: int = 0, n: int = 0) -> bytes:
        """Return a key for all that follows from this order, and from no other."""
        header = _sealed(torch.tensor([order, streams, n], device="cpu"), self._key)
        return _subkey(self._key, self._broadcast(header).numpy().tobytes())

    def lead(self, keys: Tensor, ivs: Tensor, n: int) -> Tensor:
        key, rows = self.announce(_Order.SUM, len(keys), n), torch.cat([keys, ivs], 1)
        self._broadcast(_sealed(rows, key))
        split = _Split(len(keys), n, self._group.size())
        return split.join(self._gather(split, rows, key), key).to(keys.device)

    def follow(self) -> None:
        while True:
            header = self._broadcast(_room_to_seal(3 * torch.int64.itemsize))
            key = _subkey(self._key, header.numpy().tobytes())
            order, streams, n = _opened(header, self._key).view(torch.int64).tolist()
            if order == _Order.LEAVE:
                return
            if order == _Order.SUM:
                sealed = self._broadcast(_room_to_seal(streams * (KEY_BYTES + IV_BYTES)))
                rows = _opened(sealed, key).view(streams, KEY_BYTES + IV_BYTES)
                self._gather(_Split(streams, n, self._group.size()), rows, key)

    def _broadcast(self, data: Tensor) -> Tensor:
        with _reporting_loss():
            dist.broadcast(data, 0, self._group)
        return data

    def _gather(self, split: _Split, rows: Tensor, key: bytes) -> list[Tensor]:
        keys, ivs = rows.to(self._device).split([KEY_BYTES, IV_BYTES], 1)
        own = split.sealed_part(self._group.rank(), keys, ivs, key)
        parts = [torch.empty_like(own) for _ in range(split.ranks) if self._group.rank() == 0]
        with _reporting_loss():
            dist.gather(own, parts, 0, self._group)
        return parts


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
        n = _checked_request(keys, ivs, n)
        with self._turn():
            return self._team.lead(keys, ivs, n)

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
    with _reporting_loss():
        if is_first:
            dist.init_process_group("gloo", timeout=timeout)
        group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))
    try:
        yield group
    finally:
        dist.destroy_process_group(None if is_first else group)


@contextmanager
def _reporting_loss() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ProtocolError(
            "a rank of the mask sum has died or cannot be reached; see its log, and restart "
            f"every rank. torch.distributed says: {error}"
        ) from error


def _checked_request(keys: Tensor, ivs: Tensor, n: int) -> int:
    ops.mask_sum(keys, ivs, 0)  # the kernel's own checks, before any rank is kept waiting
    return checked_integer("n", n, 0, _MAX_WORDS)


def _subkey(key: bytes, purpose: bytes) -> bytes:
    return hmac.digest(key, purpose, "sha256")


def _room_to_seal(size: int) -> Tensor:
    return torch.empty(size + in_place.SEAL_BYTES, dtype=torch.uint8, device="cpu")


def _sealed(tensor: Tensor, key: bytes) -> Tensor:
    buffer = _room_to_seal(tensor.nbytes)
    buffer[: tensor.nbytes].view(tensor.dtype).copy_(tensor.flatten())
    in_place.seal(key, buffer.numpy().data)
    return buffer


def _opened(buffer: Tensor, key: bytes) -> Tensor:
    if not in_place.unseal(key, buffer.numpy().data):
        raise ProtocolError(
            "a message between the ranks was damaged, or they have different secrets; "
            "give every rank the same one"
        )
    return buffer[: -in_place.SEAL_BYTES]
