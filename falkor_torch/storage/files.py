"""Identities, jobs and other messages as files."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from falkor_torch import wire
from falkor_torch.errors import ArgumentError, ProtocolError, StoreError

M = TypeVar("M", bound=wire.Message)


def load(kind: type[M], path: str | os.PathLike[str]) -> M:
    """Read a message. An identity is refused if every user of the machine can read it too."""
    path = Path(path)
    try:
        message = kind.from_bytes(path.read_bytes())
        if kind.KIND is wire.Kind.IDENTITY and path.stat().st_mode & 0o004:
            raise ArgumentError(f"every user can read the private key {path}; run chmod 600 on it")
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except ProtocolError as error:
        raise ArgumentError(f"{path}: {error}") from None
    return message


def write_whole(
    path: Path, buffers: Iterable[wire.Buffer], *, mode: int = 0o600, replace: bool = False
) -> None:
    """Write a file that is on the disk when this returns, and is never seen in part."""
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            os.fchmod(file.fileno(), mode)
            file.writelines(buffers)
            file.flush()
            os.fsync(file.fileno())
        (os.replace if replace else os.link)(draft, path)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Put the names in a folder on the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait until nobody else, in any process, is in such a block for this file or folder."""
    with contextlib.ExitStack() as held:
        descriptor = os.open(path, os.O_RDONLY)
        held.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may hold it open
        yield


def discard(paths: Iterable[Path]) -> None:
    """Delete files that nothing needs any more. One that will not go costs only its room."""
    for path in list(paths):
        with contextlib.suppress(OSError):
            path.unlink()


@contextlib.contextmanager
def reporting_errors(folder: Path) -> Iterator[None]:
    """Turn a failure of a store's folder into a `StoreError`."""
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"cannot use the store {folder}: {error.strerror}. Check the path, its permissions and "
            "the free space."
        ) from error
