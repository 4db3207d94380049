"""Bytes that are read and written by range: in a file, or while they are few, in memory."""

import mmap
import os
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import numpy as np
from torch import Tensor
from typing_extensions import override

from falkor_torch import wire
from falkor_torch.errors import StoreError

IN_MEMORY_BYTES = 2**26  # a copy of anything larger goes to the disk
_PIECE_BYTES = 2**20


class DamagedError(StoreError):
    """A file is not what was written, so reading it again would be in vain."""


class Blob(ABC):
    """Threads may share one, for ranges that do not overlap."""

    @property
    @abstractmethod
    def size(self) -> int:
        """Where the bytes end."""

    @abstractmethod
    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill a buffer."""

    @abstractmethod
    def write(self, data: wire.Buffer, offset: int) -> None:
        """Write all of `data`."""

    @abstractmethod
    def truncate(self, size: int) -> None:
        """Set where the bytes end. Any that were never written are zeros."""

    @abstractmethod
    def view(self) -> memoryview:
        """Return all the bytes, of which only those that are looked at cost memory."""

    def read(self, offset: int, size: int) -> memoryview:
        """Return a range, in aligned memory of its own."""
        buffer = np.empty(size, np.uint8).data
        self.read_into(buffer, offset)
        return buffer

    def words(self, start: int, stop: int) -> Tensor:
        """Return a range of ring words."""
        return wire.words_of(self.read(start * wire.WORD_BYTES, (stop - start) * wire.WORD_BYTES))

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        """Yield a range, to read and not to change, with at most a megabyte copied at a time."""
        stop = self.size if stop is None else stop
        for offset in range(start, stop, _PIECE_BYTES):
            yield self.read(offset, min(_PIECE_BYTES, stop - offset))


class MemoryBlob(Blob):
    """Room for up to `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self._memory = np.zeros(capacity, np.uint8).data
        self._size = 0

    @property
    @override
    def size(self) -> int:
        return self._size

    @override
    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self.view()[offset : offset + len(buffer)]

    @override
    def write(self, data: wire.Buffer, offset: int) -> None:
        self._memory[offset : offset + len(data)] = data
        self._size = max(self._size, offset + len(data))

    @override
    def truncate(self, size: int) -> None:
        self._size = size

    @override
    def view(self) -> memoryview:
        return self._memory[: self._size]

    @override
    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        yield self.view()[start:stop]


class FileBlob(Blob):
    """A file that stays open while anything refers to it. A failure is a `StoreError`."""

    def __init__(self, descriptor: int, name: str, cure: str) -> None:
        self.descriptor = descriptor
        self.name = name
        self.cure = cure
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def open(cls, path: Path, *, writable: bool = False) -> Self:
        """Open a file. One to write is made if need be, for its owner alone."""
        cure = "check its permissions, its disk and the free space"
        with _reporting_errors("write" if writable else "read", str(path), cure):
            flags = os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY
            return cls(os.open(path, flags, 0o600), str(path), cure)

    @classmethod
    def temporary(cls, size: int) -> Self:
        """Make a file with no name, which goes when it is dropped or the process ends."""
        folder = os.environ.get("TMPDIR") or "/var/tmp"  # /tmp often lies in memory
        name = f"a temporary file in {folder}"
        cure = f"set TMPDIR to a folder on a disk with {size / 1e9:.2g} GB of free space"
        with _reporting_errors("write", name, cure), tempfile.TemporaryFile(dir=folder) as file:
            return cls(os.dup(file.fileno()), name, cure)

    @property
    @override
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    @override
    def read_into(self, buffer: memoryview, offset: int) -> None:
        with _reporting_errors("read", self.name, self.cure):
            while buffer:
                if not (size := os.preadv(self.descriptor, [buffer], offset)):
                    raise DamagedError(f"{self.name} is damaged: it ends too early")
                buffer, offset = buffer[size:], offset + size

    @override
    def write(self, data: wire.Buffer, offset: int) -> None:
        left = memoryview(data)
        with _reporting_errors("write", self.name, self.cure):
            while left:
                size = os.pwrite(self.descriptor, left, offset)
                left, offset = left[size:], offset + size

    @override
    def view(self) -> memoryview:
        return memoryview(self.map(mmap.ACCESS_READ) if self.size else b"")

    def map(self, access: int) -> mmap.mmap:
        """Map the whole file into memory."""
        with _reporting_errors("map", self.name, "check the free memory"):
            return mmap.mmap(self.descriptor, 0, access=access)

    @override
    def truncate(self, size: int) -> None:
        with _reporting_errors("write", self.name, self.cure):
            os.ftruncate(self.descriptor, size)

    def sync(self) -> None:
        """Return once all that was written is on the disk."""
        with _reporting_errors("write", self.name, self.cure):
            os.fdatasync(self.descriptor)


def scratch(size: int) -> Blob:
    """Return room for a private copy of something."""
    return MemoryBlob(size) if size <= IN_MEMORY_BYTES else FileBlob.temporary(size)


@contextmanager
def _reporting_errors(action: str, name: str, cure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot {action} {name}: {error.strerror}; {cure}") from None
