"""The framing of everything that is sent or stored.

A message is `FLKR`, its kind and its version as two bytes each, and then its fields. Integers take
8 bytes, and all is little-endian. Formats that are kept in files end in their own SHA-256. A
decoder reads every version up to its own, into today's types.
"""

import hashlib
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import ClassVar, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from falkor_torch.errors import ArgumentError, EncodingError, ProtocolError

Buffer: TypeAlias = bytes | bytearray | memoryview

DIGEST_BYTES = 32
WORD_BYTES = 8
_MAGIC = b"FLKR"
_HEADER = struct.Struct("<4sHH")
_INTEGER_BYTES = 8
_KNOWN_TO_NUMPY = {torch.int64, torch.float32, torch.float64}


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
    TICKET = 12
    TICKET_SLOT = 13
    SPENT_ROUNDS = 14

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

    def integers(self, values: Sequence[int]) -> None:
        """Write a count, then the integers."""
        self.raw(struct.pack(f"<{1 + len(values)}Q", len(values), *values))

    def blob(self, data: bytes) -> None:
        """Write a size, then the bytes."""
        self.buffers += len(data).to_bytes(_INTEGER_BYTES, "little"), data

    def text(self, value: str) -> None:
        """Write a blob of UTF-8."""
        self.blob(value.encode())

    def words(self, words: Tensor) -> None:
        """Write a count, then the ring words."""
        if not isinstance(words, Tensor) or words.dtype != torch.int64 or words.dim() != 1:
            raise ProtocolError("a message's words must be a vector of dtype torch.int64")
        self.integer(len(words))
        self.raw(bytes_of(words))


class Reader:
    """Takes fields in order. It checks each size against what is left before it allocates.

    Attributes:
        received: The whole message.
        version: Its format version.
    """

    def __init__(self, data: Buffer, kind: Kind, newest_version: int = 1) -> None:
        self.received = self._left = memoryview(data).cast("B")
        self._kind = kind
        self.version = self._read_header(newest_version)

    @property
    def position(self) -> int:
        """How many bytes have been read."""
        return len(self.received) - len(self._left)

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
        return words_of(self.take(self.integer() * WORD_BYTES), copy=True)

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

    def _read_header(self, newest_version: int) -> int:
        magic, kind, version = _HEADER.unpack(self.take(_HEADER.size))
        if magic != _MAGIC:
            raise ProtocolError(
                f"this is no falkor_torch {self._kind}: it does not start with FLKR"
            )
        if kind != self._kind:
            found = Kind(kind) if kind in list(Kind) else f"unknown ({kind})"
            raise ProtocolError(f"expected a message of kind '{self._kind}', but got '{found}'")
        if not 1 <= version <= newest_version:
            raise ProtocolError(
                f"the {self._kind} has format version {version}, and this falkor_torch reads up to "
                f"version {newest_version}; upgrade it"
            )
        return int(version)


class Message(ABC):
    """Something with a wire format. A subclass writes and reads its own fields."""

    KIND: ClassVar[Kind]
    VERSION: ClassVar[int] = 1
    HASHED_SINCE: ClassVar[int | None] = None  # the version from which it ends in a hash

    @property
    def version(self) -> int:
        """The format version in which this is written."""
        return self.VERSION

    @abstractmethod
    def write(self, writer: Writer) -> None:
        """Write the fields."""

    @classmethod
    @abstractmethod
    def read(cls, reader: Reader) -> Self:
        """Read what `write` wrote in `reader.version`."""

    def to_buffers(self) -> list[Buffer]:
        """Return the pieces of `to_bytes()`, to send or save with no copy of any words."""
        writer = Writer()
        writer.raw(_HEADER.pack(_MAGIC, self.KIND, self.version))
        self.write(writer)
        if self._ends_in_hash(self.version):
            writer.raw(sha256(writer.buffers))
        return writer.buffers

    def to_bytes(self) -> bytes:
        """Return the wire form."""
        return b"".join(self.to_buffers())

    @classmethod
    def from_bytes(cls, data: Buffer) -> Self:
        """Rebuild what `to_bytes()` gave, or raise `ProtocolError`."""
        if not isinstance(data, Buffer):
            raise ArgumentError(f"from_bytes takes bytes, not {type(data).__name__}")
        reader = Reader(data, cls.KIND, cls.VERSION)
        message = cls.read_checked(reader)
        digest = reader.raw(DIGEST_BYTES) if cls._ends_in_hash(reader.version) else None
        reader.finish()
        if digest and digest != sha256([reader.received[:-DIGEST_BYTES]]):
            raise ProtocolError(
                f"the {cls.KIND} is damaged: its hash is wrong; restore a good copy"
            )
        return message

    @classmethod
    def read_checked(cls, reader: Reader) -> Self:
        """Read the fields, and blame the message for any that makes no sense."""
        try:
            return cls.read(reader)
        except (ArgumentError, EncodingError, UnicodeDecodeError) as error:
            raise ProtocolError(f"the {cls.KIND} is malformed: {error}") from None

    @classmethod
    def _ends_in_hash(cls, version: int) -> bool:
        return cls.HASHED_SINCE is not None and version >= cls.HASHED_SINCE


def sha256(buffers: Iterable[Buffer]) -> bytes:
    """Hash buffers, taken end to end, where they lie."""
    digest = hashlib.sha256()
    for buffer in buffers:
        digest.update(buffer)
    return digest.digest()


def words_of(data: Buffer, *, copy: bool = False) -> Tensor:
    """Return bytes as ring words: where they lie if they are aligned and writable, or a copy."""
    words = np.frombuffer(data, np.int64)
    is_usable = words.flags.aligned and words.flags.writeable
    return torch.from_numpy(words if is_usable and not copy else words.copy())


def bytes_of(tensor: Tensor) -> memoryview:
    """Return a tensor's numbers in row-major order, with no copy if they lie so on the CPU."""
    if tensor.dtype in _KNOWN_TO_NUMPY and tensor.is_contiguous():  # quicker, for small ones
        return tensor.numpy(force=True).ravel().view(np.uint8).data
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return plain.as_strided([plain.numel()], [1]).view(torch.uint8).numpy().data
