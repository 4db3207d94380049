"""Opens the files of a funnel's store, if they have the hash that its database holds."""

import asyncio
import os
from pathlib import Path

from falkor_torch.errors import StoreError
from falkor_torch.services.tensor_files import digest_of
from falkor_torch.storage.blobs import DamagedError, FileBlob


class CheckedFiles:
    """Hashes a file whenever it has changed, and not for each of its readers."""

    def __init__(self) -> None:
        self._checked: dict[bytes, tuple[int, ...]] = {}
        self._lock = asyncio.Lock()

    async def open(self, path: Path, digest: bytes, cure: str) -> FileBlob:
        """Open a file, if it is whole."""
        async with self._lock:
            try:
                file = FileBlob.open(path)
                version = _version_of(file)
                is_whole = self._checked.get(digest) == version or (
                    await asyncio.to_thread(digest_of, file) == digest
                )
            except StoreError as error:
                raise StoreError(f"{error}. Failing that, {cure}") from None
            if not is_whole:
                raise DamagedError(f"{path} is damaged; {cure}")
            self._remember(digest, version)
        return file

    def vouch(self, file: FileBlob, digest: bytes) -> None:
        """Note the hash of a file that has just been written, under any name."""
        self._remember(digest, _version_of(file))

    def _remember(self, digest: bytes, version: tuple[int, ...]) -> None:
        self._checked.pop(digest, None)
        self._checked = dict([*self._checked.items(), (digest, version)][-3:])


def _version_of(file: FileBlob) -> tuple[int, ...]:
    facts = os.fstat(file.descriptor)
    return facts.st_ino, facts.st_mtime_ns, facts.st_size
