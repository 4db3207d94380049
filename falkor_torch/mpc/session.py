"""Where a server and the dealer differ. Every other program is the same for both.

The dealer runs the servers' program on no data, and so knows which correlation is needed when. It
gives each server a seed, from which that server draws its share of every random value. Of a value
that the dealer computes, the last server's share is sent instead.
"""

import functools
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from enum import Enum

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from falkor_torch import wire
from falkor_torch.errors import ProtocolError
from falkor_torch.mpc.shared import Shared
from falkor_torch.ops import wide
from falkor_torch.ops.seeds import SEED_BYTES, expand
from falkor_torch.parties import Expect, PartyId, Program, Send

# The dealer stays at most two windows ahead of the last server, which bounds what waits there.
WINDOW_BYTES = 2**22
_SLICED_BYTES = 2**18  # from here on, the bytes that slices save are worth a round
_WANTED, _UNWANTED = b"\1", b"\0"


class ShareKind(Enum):
    """How shares add up."""

    WIDE = "mod 2^128"
    BITS = "by xor, 64 to a word"

    def words(self, shape: wide.Shape) -> wide.Shape:
        """Return the shape of the int64 tensor that holds a share."""
        return (*shape, 2) if self is ShareKind.WIDE else shape

    def add(self, parts: Sequence[Tensor], signs: Sequence[int] | None = None) -> Tensor:
        """Add up shares, or subtract those whose sign is -1."""
        if self is ShareKind.BITS:
            return functools.reduce(torch.bitwise_xor, parts)
        terms = zip(signs or [1] * len(parts), parts, strict=True)
        return wide.sum_terms(terms, parts[0].shape[:-1])


class _Stream:
    """The AES-CTR stream of a seed. No word is given out twice."""

    _REFILL_WORDS = 2**13  # most draws are tiny, and would be all overhead

    def __init__(self, seed: bytes) -> None:
        self._seed = seed
        self._made = 0
        self._spare = np.empty(0, np.int64)

    def take(self, shape: wide.Shape) -> Tensor:
        n = math.prod(shape)
        if n > len(self._spare):
            count = max(n + n % 2, self._REFILL_WORDS)
            self._spare = expand([self._seed], count, offset=self._made).numpy()
            self._made += count
        words, self._spare = self._spare[:n], self._spare[n:]
        return torch.from_numpy(words.reshape(shape))


class Session(ABC):
    """One run of a program among some servers, which are parties 0 on, and the dealer after them.

    Attributes:
        leads: Whether this is the one server that adds public values to its shares.
        deals: Whether this is the dealer.
    """

    leads: bool
    deals: bool

    def __init__(self, servers: int, seeds: Sequence[bytes]) -> None:
        self._last, self._dealer = servers - 1, servers
        self._streams = [_Stream(seed) for seed in seeds]
        self._bytes_in_window = 0

    @abstractmethod
    def random(self, shape: wide.Shape, kind: ShareKind = ShareKind.WIDE) -> Tensor:
        """Return a share of fresh uniform values. The dealer gets the values."""

    @abstractmethod
    def deal(
        self, shape: wide.Shape, value: Callable[[], Tensor], kind: ShareKind = ShareKind.WIDE
    ) -> Program[Tensor]:
        """Return a share of a value that the dealer computes. The dealer gets the value."""

    @abstractmethod
    def open(self, *values: Shared) -> Program[list[Tensor]]:
        """Show values to all servers, in one round. The dealer gets a zero for each."""

    @abstractmethod
    def open_bits(self, planes: Tensor) -> Program[Tensor]:
        """Show bits to all servers. What the dealer gets means nothing."""

    def shared(self, words: Tensor, scale: int, bound: float) -> Shared:
        """Describe a share."""
        return Shared(((1, words),), tuple(words.shape[:-1]), scale, bound, self.leads)

    def _fills_window(self, correction: Tensor) -> bool:
        self._bytes_in_window += correction.nbytes
        if full := self._bytes_in_window >= WINDOW_BYTES:
            self._bytes_in_window = 0
        return full


class ServerSession(Session):
    """A server's side."""

    deals = False

    def __init__(self, me: PartyId, servers: int, seed: bytes) -> None:
        super().__init__(servers, [seed])
        self._me = me
        self._peers = [peer for peer in range(servers) if peer != me]
        self.leads = me == 0

    @classmethod
    def start(cls, me: PartyId, servers: int) -> "Program[ServerSession]":
        """Ask the dealer for a seed."""
        if me == servers - 1:
            yield Send("start", {servers: _WANTED})
        inbox = yield Expect("seed", [servers], SEED_BYTES)
        return cls(me, servers, bytes(_checked(inbox[servers], SEED_BYTES, servers)))

    @staticmethod
    def dismiss_dealer(me: PartyId, servers: int) -> Program[None]:
        """Tell the dealer that nothing is to be computed."""
        if me == servers - 1:
            yield Send("start", {servers: _UNWANTED})

    @override
    def random(self, shape: wide.Shape, kind: ShareKind = ShareKind.WIDE) -> Tensor:
        return self._streams[0].take(kind.words(shape))

    @override
    def deal(
        self, shape: wide.Shape, value: Callable[[], Tensor], kind: ShareKind = ShareKind.WIDE
    ) -> Program[Tensor]:
        if self._me != self._last:
            return self.random(shape, kind)
        (share,) = yield from _receive("deal", {self._dealer: kind.words(shape)})
        if self._fills_window(share):
            yield Send("more", {self._dealer: b""})
        return share

    @override
    def open(self, *values: Shared) -> Program[list[Tensor]]:
        return (yield from self._open([value.words for value in values], ShareKind.WIDE))

    @override
    def open_bits(self, planes: Tensor) -> Program[Tensor]:
        return (yield from self._open([planes], ShareKind.BITS))[0]

    def _open(self, shares: list[Tensor], kind: ShareKind) -> Program[list[Tensor]]:
        servers = len(self._peers) + 1
        if min((share.nbytes for share in shares), default=0) * (servers - 2) >= _SLICED_BYTES:
            return (yield from self._open_by_slices(shares, kind))
        for share in shares:
            yield Send("open", dict.fromkeys(self._peers, wire.bytes_of(share)))
        opened = []
        for share in shares:
            others = yield from _receive("open", dict.fromkeys(self._peers, share.shape))
            opened.append(kind.add([share, *others]))
        return opened

    def _open_by_slices(self, shares: list[Tensor], kind: ShareKind) -> Program[list[Tensor]]:
        """Let each server add up one slice: two rounds, but far fewer bytes as servers grow."""
        me, peers, element = self._me, self._peers, kind.words((-1,))
        sliced = [list(share.view(element).tensor_split(len(peers) + 1)) for share in shares]
        for slices in sliced:
            yield Send("slice", {peer: wire.bytes_of(slices[peer]) for peer in peers})
        for slices in sliced:
            others = yield from _receive("slice", dict.fromkeys(peers, slices[me].shape))
            slices[me] = kind.add([slices[me], *others])
        for slices in sliced:
            yield Send("open", dict.fromkeys(peers, wire.bytes_of(slices[me])))
        opened = []
        for share, slices in zip(shares, sliced, strict=True):
            sums = yield from _receive("open", {peer: slices[peer].shape for peer in peers})
            opened.append(torch.cat([*sums[:me], slices[me], *sums[me:]]).view(share.shape))
        return opened


class DealerSession(Session):
    """The dealer's side. It hears only when to start and when to go on."""

    leads = False
    deals = True

    def __init__(self, seeds: Sequence[bytes]) -> None:
        super().__init__(len(seeds), seeds)
        self._is_ahead = False

    @classmethod
    def run(cls, servers: int, program: Callable[[Session], Program[object]]) -> Program[None]:
        """Deal for one run of a program, from new seeds."""
        inbox = yield Expect("start", [servers - 1], len(_WANTED))
        if inbox[servers - 1] == _UNWANTED:
            return
        seeds = [secrets.token_bytes(SEED_BYTES) for _ in range(servers)]
        yield Send("seed", dict(enumerate(seeds)))
        session = cls(seeds)
        yield from program(session)
        yield from session._wait_for_the_last_window()

    @override
    def random(self, shape: wide.Shape, kind: ShareKind = ShareKind.WIDE) -> Tensor:
        return kind.add([stream.take(kind.words(shape)) for stream in self._streams])

    @override
    def deal(
        self, shape: wide.Shape, value: Callable[[], Tensor], kind: ShareKind = ShareKind.WIDE
    ) -> Program[Tensor]:
        drawn = [stream.take(kind.words(shape)) for stream in self._streams[:-1]]
        whole = value().view(kind.words(shape))
        correction = kind.add([whole, *drawn], [1] + [-1] * len(drawn))
        yield Send("deal", {self._last: wire.bytes_of(correction)})
        if self._fills_window(correction):
            yield from self._wait_for_the_last_window()
            self._is_ahead = True
        return whole

    @override
    def open(self, *values: Shared) -> Program[list[Tensor]]:
        yield from ()
        return [wide.sum_terms([], ())] * len(values)

    @override
    def open_bits(self, planes: Tensor) -> Program[Tensor]:
        yield from ()
        return planes

    def _wait_for_the_last_window(self) -> Program[None]:
        if self._is_ahead:
            yield Expect("more", [self._last], 0)


def exchange(step: str, me: PartyId, servers: int, body: bytes) -> Program[list[bytes]]:
    """Send a body to the other servers, and return every server's, which are all as long."""
    peers = [peer for peer in range(servers) if peer != me]
    yield Send(step, dict.fromkeys(peers, body))
    inbox = {me: body, **(yield Expect(step, peers, len(body)))}
    return [bytes(_checked(inbox[server], len(body), server)) for server in range(servers)]


def _receive(step: str, shapes: Mapping[PartyId, wide.Shape]) -> Program[list[Tensor]]:
    sizes = {sender: wire.WORD_BYTES * math.prod(shape) for sender, shape in shapes.items()}
    inbox = yield Expect(step, shapes.keys(), max(sizes.values()))
    return [
        wire.words_of(_checked(inbox[sender], sizes[sender], sender)).view(*shape)
        for sender, shape in shapes.items()
    ]


def _checked(body: wire.Buffer, size: int, sender: PartyId) -> wire.Buffer:
    if (found := memoryview(body).nbytes) != size:
        raise ProtocolError(
            f"party {sender} sent {found:,} bytes where {size:,} are due; "
            "check that all parties have the same job and version of falkor_torch"
        )
    return body
