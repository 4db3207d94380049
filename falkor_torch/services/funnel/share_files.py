"""Where a window of a server's share lies while it arrives, so that a restart can go on with it."""

import struct
from pathlib import Path

from typing_extensions import override

from falkor_torch import wire
from falkor_torch.encoding import Section
from falkor_torch.storage.blobs import Blob, FileBlob

_HEAD = struct.Struct("<32sQQQ")  # the cohort's digest, the window, and how many bytes are here
_HEAD_BYTES = 4096


class ShareFile(Blob):
    """One window after another overwrites the file, as fresh pages would cost more than the TLS.

    It starts with what the file has of this window. It is never synced, so the sum's check must
    vouch for that.
    """

    def __init__(self, path: Path, cohort: bytes, window: Section) -> None:
        self.window = window
        self._file = FileBlob.open(path, writable=True)
        self._name = (cohort, *window)
        self._size = 0
        if self._file.size >= _HEAD_BYTES:
            *name, size = _HEAD.unpack(self._file.read(0, _HEAD.size))
            whole = min(window.length * wire.WORD_BYTES, self._file.size - _HEAD_BYTES)
            self._size = size if tuple(name) == self._name and size <= whole else 0
        self.truncate(self._size)

    @property
    @override
    def size(self) -> int:
        return self._size

    @override
    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._file.read_into(buffer, _HEAD_BYTES + offset)

    @override
    def write(self, data: wire.Buffer, offset: int) -> None:
        self._file.write(data, _HEAD_BYTES + offset)
        self.truncate(offset + len(data))

    @override
    def truncate(self, size: int) -> None:
        self._file.write(_HEAD.pack(*self._name, size), 0)
        self._size = size

    @override
    def view(self) -> memoryview:
        return self._file.view()[_HEAD_BYTES:][: self._size]
