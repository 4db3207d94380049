"""The file of one body on its way in, and the checksums of its words so far."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from falkor_torch import ops, wire
from falkor_torch.errors import NetworkError
from falkor_torch.network.bodies import Slowness
from falkor_torch.ops.payload import CHECKSUMS_BYTES
from falkor_torch.storage.blobs import FileBlob
from falkor_torch.storage.direct import BLOCK_BYTES, CACHED_BYTES, DirectFile, joined


class Staged(NamedTuple):
    """A whole body's file, and the checksums of the words that it starts with."""

    path: Path
    checksums: ops.Checksums


class Stage:
    """One body so far. Its file grows by whole words, so that each is checked as it comes."""

    def __init__(self, path: Path, words: int, found_bytes: int = 0) -> None:
        self.path = path
        self.size = found_bytes - found_bytes % wire.WORD_BYTES
        self.claimed = self.size  # with what is about to be written
        self.is_from_before = self.size > 0
        self.touched = time.monotonic()
        self.slowness = Slowness()
        self.checksums = ops.Checksums()
        self._end_of_words = words * wire.WORD_BYTES
        self._checked = 0
        self._lock = threading.Lock()  # a write may outlast the request that began it

    def writer(self, position: int, size: int) -> Callable[[list[bytes]], None]:
        """Open the file, and return what takes a body of `size` bytes from a position on."""
        kind, spare = DirectFile if self._end_of_words else FileBlob, b""
        with self._lock:
            if position != self.size:
                raise self.misplaced(position)
            file = kind.open(self.path, writable=True)
            for piece in file.pieces(self._checked, min(self.size, self._end_of_words)):
                self._check(piece)

        def write(pieces: list[bytes]) -> None:
            nonlocal position, spare
            data = joined([spare, *pieces])
            end = position + len(data)
            odd = end % (BLOCK_BYTES if end > CACHED_BYTES else wire.WORD_BYTES)
            usable = len(data) if end == size else max(len(data) - odd, 0)
            piece, spare = data[:usable], bytes(data[usable:])
            with self._lock:
                if position == self.size:
                    file.write(piece, position)
                    self._check(piece[: max(self._end_of_words - position, 0)])
                    self.size += usable
            position += usable

        return write

    @staticmethod
    def misplaced(position: int) -> NetworkError:
        """Return the refusal of bytes that do not follow on."""
        return NetworkError(f"it does not have exactly the first {position:,} bytes of the body")

    def is_intact(self) -> bool:
        """Tell whether the words have the checksums that follow them, if there are words."""
        if not self._end_of_words:
            return True
        sent = FileBlob.open(self.path).read(self._end_of_words, CHECKSUMS_BYTES)
        return self.checksums == ops.Checksums.from_bytes(sent)

    def _check(self, piece: memoryview) -> None:
        found = ops.fold(wire.words_of(piece), position=self._checked // wire.WORD_BYTES)
        self.checksums = self.checksums.plus(found)
        self._checked += len(piece)
