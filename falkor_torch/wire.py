"""The framing of everything that is sent or stored.

A message is `FLKR`, its kind and its version as two bytes each, and then its fields. Integers take
8 bytes, and all is little-endian. Formats that are kept in files end in their own SHA-256.
"""

import hashlib
import struct
from abc import ABC, abstractmethod
from enum import IntEnum
from typing import ClassVar, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from falkor_torch.errors import ArgumentError, EncodingError, ProtocolError

Buffer: TypeAlias = bytes | bytearray | memoryview

DIGEST_BYTES = 32
_MAGIC = b"FLKR"
_HEADER = struct.Struct("<4sHH")
_INTEGER_BYTES = 8


class Kind(IntEnum):
    """What a message is. These numbers are stored, so none may change."""

    IDENTITY = 1
    PUBLIC_IDENTITY = 2
    JOB = 3
    ENROLMENT = 4
    UPLOAD = 5
    COHORT = 6
    MASKED_SUM = 7
    SHARE = 8
    # 9 is the state of a generator, which the native library reads and writes.
    MODEL = 10
    RESULT = 11

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class Writer:
    """Collects fields without copying them."""

    def __init__(self) -> None:
        self.buffers: list[Buffer] = []

    def raw(self, data: Buffer) -> None:
        """Write a field whose size the reader knows."""
        self.buffers.append(data)

    def integer(self, value: int) -> None:
        """Write an integer from 0 to 2^64 - 1."""
        self.raw(value.to_bytes(_INTEGER_BYTES, "little"))

    def blob(self, data: bytes) -> None:
        """Write a size, then the bytes."""
        self.integer(len(data))
        self.raw(data)

    def text(self, value: str) -> None:
        """Write a blob of UTF-8."""
        self.blob(value.encode())

    def words(self, words: Tensor) -> None:
        """Write a count, then the ring words."""
        if not isinstance(words, Tensor) or words.dtype != torch.int64 or words.dim() != 1:
            raise ProtocolError("a message's words must be a vector of dtype torch.int64")
        self.integer(len(words))
        self.raw(words.cpu().contiguous().numpy().view(np.uint8).data)


class Reader:
    """Takes fields in order. It checks each size against what is left before it allocates."""

    def __init__(self, data: Buffer, kind: Kind) -> None:
        self._left = memoryview(data).cast("B")
        self._kind = kind

    def raw(self, size: int) -> bytes:
        """Read `size` bytes."""
        return bytes(self.take(size))

    def integer(self, limit: int = 2**64 - 1) -> int:
        """Read an integer from 0 to `limit`."""
        value = int.from_bytes(self.take(_INTEGER_BYTES), "little")
        if value > limit:
            raise ProtocolError(
                f"the {self._kind} is malformed: it has {value:,} where the limit is {limit:,}"
            )
        return value

    def blob(self) -> bytes:
        """Read a size, then the bytes."""
        return self.raw(self.integer())

    def text(self) -> str:
        """Read a blob of UTF-8."""
        return self.blob().decode()

    def words(self) -> Tensor:
        """Read a count, then the ring words, into a tensor of their own."""
        data = self.take(self.integer() * _INTEGER_BYTES)
        return torch.from_numpy(np.frombuffer(data, np.int64).copy())

    def finish(self) -> None:
        """Refuse leftovers."""
        if self._left:
            raise ProtocolError(
                f"the {self._kind} has {len(self._left):,} extra bytes after its end; "
                "pass exactly what to_bytes() returned"
            )

    def take(self, size: int) -> memoryview:
        """Read `size` bytes where they lie."""
        if size > len(self._left):
            raise ProtocolError(
                f"the {self._kind} is truncated: at least {size - len(self._left):,} bytes are "
                "missing; send or copy it again"
            )
        field, self._left = self._left[:size], self._left[size:]
        return field


class Message(ABC):
    """Something with a wire format. A subclass writes and reads its own fields."""

    KIND: ClassVar[Kind]
    VERSION: ClassVar[int] = 1
    STORED: ClassVar[bool] = False  # whether it ends in a hash, against damage at rest

    @abstractmethod
    def write(self, writer: Writer) -> None:
        """Write the fields."""

    @classmethod
    @abstractmethod
    def read(cls, reader: Reader) -> Self:
        """Read what `write` wrote."""

    def to_buffers(self) -> list[Buffer]:
        """Return the pieces of `to_bytes()`, to send or save with no copy of any words."""
        writer = Writer()
        writer.raw(_HEADER.pack(_MAGIC, self.KIND, self.VERSION))
        self.write(writer)
        if self.STORED:
            writer.raw(hashlib.sha256(b"".join(writer.buffers)).digest())
        return writer.buffers

    def to_bytes(self) -> bytes:
        """Return the wire form."""
        return b"".join(self.to_buffers())

    @classmethod
    def from_bytes(cls, data: Buffer) -> Self:
        """Rebuild what `to_bytes()` gave, or raise `ProtocolError`."""
        if not isinstance(data, Buffer):
            raise ArgumentError(f"from_bytes takes bytes, not {type(data).__name__}")
        reader = Reader(data, cls.KIND)
        cls._check_header(reader.raw(_HEADER.size))
        try:
            message = cls.read(reader)
        except (ArgumentError, EncodingError, UnicodeDecodeError) as error:
            raise ProtocolError(f"the {cls.KIND} is malformed: {error}") from None
        digest = reader.raw(DIGEST_BYTES) if cls.STORED else None
        reader.finish()
        if digest and digest != hashlib.sha256(bytes(data)[:-DIGEST_BYTES]).digest():
            raise ProtocolError(
                f"the {cls.KIND} is damaged: its hash is wrong; restore a good copy"
            )
        return message

    @classmethod
    def _check_header(cls, header: bytes) -> None:
        magic, kind, version = _HEADER.unpack(header)
        if magic != _MAGIC:
            raise ProtocolError(f"this is no falkor_torch {cls.KIND}: it does not start with FLKR")
        if kind != cls.KIND:
            found = Kind(kind) if kind in list(Kind) else f"unknown ({kind})"
            raise ProtocolError(f"expected a message of kind '{cls.KIND}', but got '{found}'")
        if version != cls.VERSION:
            raise ProtocolError(
                f"the {cls.KIND} has format version {version}, and this falkor_torch reads "
                f"version {cls.VERSION}; upgrade it"
            )
