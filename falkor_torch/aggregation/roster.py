"""The files in which a server's operator lists the clients that it may enrol, and may not."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from typing_extensions import override

from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.crypto import FINGERPRINT_BYTES
from falkor_torch.errors import ArgumentError, StoreError
from falkor_torch.storage import files

_DIGITS = 2 * FINGERPRINT_BYTES
_ID = re.compile(f"[0-9a-fA-F]{{{_DIGITS}}}")
_REVOKED_HEADING = b"# falkor_torch revocations, format version 1. Keep this with the roster.\n"


class RosterError(ArgumentError):
    """A roster cannot be read. Nobody is admitted until it is mended."""


class RosterFile:
    """Returns the ids in a file, which it reads again whenever that has changed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._read = functools.lru_cache(1)(lambda version: self._parse())

    def __call__(self) -> ClientSet:
        """Return the ids."""
        try:
            facts = self.path.stat()
        except OSError as error:
            raise RosterError(f"cannot read the roster {self.path}: {error.strerror}") from None
        return self._read((facts.st_ino, facts.st_ctime_ns, facts.st_size))

    def _parse(self) -> ClientSet:
        return ClientSet.of(read_roster(self.path))


class RevocationFile(RosterFile):
    """A job's revoked clients, in the form of a roster. It outlives the server's store."""

    @override
    def __call__(self) -> ClientSet:
        """Return the ids. There is no file until the first revocation."""
        return super().__call__() if os.path.lexists(self.path) else ClientSet()

    def add(self, clients: Iterable[bytes]) -> None:
        """Put more ids on the disk."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with files.locked(self.path.parent):
                text = _revocations_text({*self(), *clients})
                files.write_whole(self.path, [text], mode=0o644, replace=True)
        except OSError as error:
            raise StoreError(
                f"cannot keep revocations in {self.path}: {error.strerror}; make that folder "
                "writable, or take the revoked clients off the roster"
            ) from None

    @override
    def _parse(self) -> ClientSet:
        with contextlib.suppress(RosterError, OSError):
            clients = super()._parse()
            if self.path.read_bytes().split() == _revocations_text(clients).split():
                return clients
        raise StoreError(
            f"{self.path} is damaged or unreadable. Restore it, or delete it if the server's store "
            "is intact, which has the same revocations."
        )


def _revocations_text(clients: Iterable[bytes]) -> bytes:
    lines = "".join(f"{client.hex()}\n" for client in sorted(clients)).encode()
    return _REVOKED_HEADING + lines + f"# SHA-256 {hashlib.sha256(lines).hexdigest()}\n".encode()


def parse_id(text: str) -> bytes:
    """Read a party's id as `falkor keygen` prints it."""
    if not _ID.fullmatch(text):
        # The text is not shown: it may be a secret that was pasted by mistake.
        raise ArgumentError(
            f"an id is {_DIGITS} hex digits, as falkor keygen prints it, but this is "
            f"{'not hex' if len(text) == _DIGITS else f'{len(text)} characters long'}"
        )
    return bytes.fromhex(text)


def read_roster(path: str | os.PathLike[str]) -> frozenset[bytes]:
    """Read one client id from each line. Blank lines, and all after a `#`, are skipped."""
    try:
        text = Path(path).read_text("utf-8-sig", errors="replace")  # a remark may hold anything
    except OSError as error:
        raise RosterError(f"cannot read the roster {path}: {error.strerror}") from None
    clients = set()
    for number, line in enumerate(text.split("\n"), start=1):
        if field := line.partition("#")[0].strip():
            try:
                clients.add(parse_id(field))
            except ArgumentError as error:
                raise RosterError(
                    f"{path}, line {number}: {error}. Give each client's id a line of its own, "
                    "put any remark after a #, and save the file as UTF-8."
                ) from None
    return frozenset(clients)
