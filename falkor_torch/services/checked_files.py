"""Opens the files of a funnel's store, if they have the hash that its database holds."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from falkor_torch.errors import StoreError


class DamagedError(StoreError):
    """A file of this funnel is not what was written, so reading it again would be in vain."""


class CheckedFiles:
    """Hashes a file whenever it has changed, and not for each of its readers."""

    def __init__(self) -> None:
        self._checked: dict[Path, object] = {}

    def open(self, path: Path, digest: bytes, cure: str) -> BinaryIO:
        """Open a file, if it is whole."""
        with reading(path, f"mend that, or {cure}"), ExitStack() as on_failure:
            file = on_failure.enter_context(path.open("rb"))
            facts = os.fstat(file.fileno())
            version = (digest, facts.st_ino, facts.st_ctime_ns, facts.st_size)
            if self._checked.get(path) != version:
                if hashlib.file_digest(file, "sha256").digest() != digest:
                    raise DamagedError(f"{path} is damaged; {cure}")
                self._checked[path] = version
                file.seek(0)
            on_failure.pop_all()
        return file


@contextmanager
def reading(path: Path | str, cure: str = "check its disk") -> Iterator[None]:
    """Turn a failure to read a file into a `StoreError`."""
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot read {path}: {error.strerror}; {cure}") from None
