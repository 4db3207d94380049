"""The two kinds of vector that these schemes send, and the server's sums of them."""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import override

from falkor_torch.errors import ArgumentError, ProtocolError
from falkor_torch.lattice import Ring
from falkor_torch.ops import lattice as native
from falkor_torch.parties import Expect, Program, Send
from falkor_torch.schemes.bodies import check_size, pack_words
from falkor_torch.schemes.member import Member
from falkor_torch.wire import WORD_BYTES, Buffer

# Bodies are only read here, and copying them would double the server's work.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


class Form(ABC):
    """How a vector of a known size travels, and how such vectors add up."""

    @property
    @abstractmethod
    def bytes(self) -> int:
        """The size of a body."""

    @abstractmethod
    def zeros(self) -> Tensor:
        """Return an empty sum."""

    @abstractmethod
    def write(self, vector: Tensor) -> Buffer:
        """Return the body of a vector, which must not change afterwards."""

    @abstractmethod
    def add_(self, total: Tensor, body: Buffer) -> Tensor:
        """Add a body to a vector, or raise `ProtocolError`."""

    def hear(self, me: Member, step: str) -> Program[Tensor]:
        """As a client, wait for the server's vector."""
        body = yield from me.hear(step, self.bytes)
        return self.add_(self.zeros(), body)

    def gather(self, me: Member, step: str) -> Program[Tensor]:
        """As the server, add up a vector from every client."""
        total = self.zeros()

        def take(_: int, body: Buffer) -> None:
            self.add_(total, body)

        yield Expect(step, me.setting.everyone, self.bytes, fold=take)
        return total

    def announce(self, me: Member, step: str, vector: Tensor) -> Send:
        """As the server, address a vector to every client."""
        return Send(step, dict.fromkeys(me.setting.everyone, self.write(vector)))

    def _view(self, body: Buffer, dtype: torch.dtype) -> Tensor:
        check_size(body, self.bytes)
        return torch.frombuffer(body, dtype=dtype)


@dataclass(frozen=True)
class Polynomials(Form):
    """A batch, with a word for each residue."""

    ring: Ring
    blocks: int

    @property
    @override
    def bytes(self) -> int:
        return self.blocks * len(self.ring.primes) * self.ring.degree * WORD_BYTES

    @override
    def zeros(self) -> Tensor:
        return self.ring.zeros(self.blocks)

    @override
    def write(self, vector: Tensor) -> Buffer:
        return pack_words(vector)

    @override
    def add_(self, total: Tensor, body: Buffer) -> Tensor:
        try:
            return self.ring.add_(total, self._view(body, torch.int64))
        except ArgumentError as error:
            raise ProtocolError(f"a message is malformed: {error}") from None


@dataclass(frozen=True)
class Numbers(Form):
    """`count` numbers modulo 2^bits, in whole bytes. In memory, their higher bits mean nothing."""

    count: int
    bits: int

    @property
    def width(self) -> int:
        """The bytes of one number."""
        return -(-self.bits // 8)

    @property
    @override
    def bytes(self) -> int:
        return self.count * self.width

    @override
    def zeros(self) -> Tensor:
        return native.empty(self.count).zero_()

    @override
    def write(self, vector: Tensor) -> Buffer:
        body = torch.empty(self.bytes, dtype=torch.uint8, device="cpu")
        native.pack(vector[: self.count], self.width, body)
        return body.numpy().data

    @override
    def add_(self, total: Tensor, body: Buffer) -> Tensor:
        native.add_packed(total[: self.count], self._view(body, torch.uint8), self.width)
        return total

    def top_bits_(self, vector: Tensor, bits: int) -> Tensor:
        """Replace each number by its top `bits` bits, read as signed."""
        return vector.bitwise_left_shift_(64 - self.bits).bitwise_right_shift_(64 - bits)
