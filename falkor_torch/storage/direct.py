"""Files that are written once and read once, and too large for the system's cache to help.

Going through that cache would cost more CPU than all else that a funnel does with them, and push
everything else out of memory.
"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from typing_extensions import override

from falkor_torch import wire
from falkor_torch.storage.blobs import FileBlob

BLOCK_BYTES = 4096
CACHED_BYTES = 2**27  # a file's start, and so all of one that is not large


class DirectFile(FileBlob):
    """Whole blocks in aligned memory go straight to and from the disk, where that can be done."""

    _direct: FileBlob | None = None

    @classmethod
    @override
    def open(cls, path: Path, *, writable: bool = False) -> Self:
        file = super().open(path, writable=writable)
        with contextlib.suppress(OSError):
            flags = os.O_DIRECT | (os.O_RDWR if writable else os.O_RDONLY)
            file._direct = FileBlob(os.open(path, flags), file.name, file.cure)
        return file

    @override
    def read(self, offset: int, size: int) -> memoryview:
        buffer = aligned(size)
        done = self._direct_part(buffer, offset)
        if self._direct and done:
            self._direct.read_into(buffer[:done], offset)
        self.read_into(buffer[done:], offset + done)
        return buffer

    @override
    def write(self, data: wire.Buffer, offset: int) -> None:
        buffer = memoryview(data)
        done = self._direct_part(buffer, offset)
        if self._direct and done:
            self._direct.write(buffer[:done], offset)
        super().write(buffer[done:], offset + done)

    def _direct_part(self, buffer: memoryview, offset: int) -> int:
        if (
            self._direct is None
            or offset < CACHED_BYTES
            or (offset | _address(buffer)) % BLOCK_BYTES
        ):
            return 0
        return len(buffer) - len(buffer) % BLOCK_BYTES


def aligned(size: int) -> memoryview:
    """Return memory that starts at a block."""
    memory = np.empty(size + BLOCK_BYTES, np.uint8).data
    return memory[-_address(memory) % BLOCK_BYTES :][:size]


def joined(pieces: Sequence[bytes]) -> memoryview:
    """Put pieces together in such memory."""
    memory = aligned(sum(map(len, pieces)))
    np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces], out=np.asarray(memory))
    return memory


def _address(buffer: memoryview) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)
