"""Whether a disk has room."""

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from falkor_torch.errors import StoreError
from falkor_torch.storage.files import discard, reporting_errors

_HUGE_BYTES = 2**30
_being_freed: list[os.stat_result] = []


def usable_space(folder: Path, reusable: Iterable[Path]) -> int:
    """Return the free bytes of a folder's disk, and those that some files or folders hold now."""
    with reporting_errors(folder):
        space = _bytes_being_freed(folder) + shutil.disk_usage(folder).free
        for path in (each for top in reusable for each in (top, *top.rglob("*"))):
            with contextlib.suppress(FileNotFoundError):
                space += path.stat().st_blocks * 512
    return space


def check_space(folder: Path, needed: int, reusable: Iterable[Path]) -> None:
    """Refuse a round that needs more than that."""
    if needed > (space := usable_space(folder, reusable)):
        raise StoreError(
            f"a round of this job needs {in_units(needed)} in {folder}, whose disk has "
            f"{in_units(space)}; make more free space, or move the store to a larger disk"
        )


@contextlib.contextmanager
def reserving(folder: Path, size: int) -> Iterator[None]:
    """Hold real blocks inside the block, as a quota may allow fewer than seem free."""
    with reporting_errors(folder), tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, size)
        yield


def discard_without_waiting(paths: Iterable[Path]) -> None:
    """Do as `discard` does, and let a thread free huge files' blocks, which can take seconds."""
    held, paths, has_huge = contextlib.ExitStack(), list(paths), False
    for path in paths:
        with contextlib.suppress(OSError):
            if (status := path.stat()).st_size > _HUGE_BYTES:
                has_huge = True
                _being_freed.append(status)
                held.callback(_being_freed.remove, status)
                held.enter_context(path.open("rb"))
    discard(paths)
    if has_huge:
        threading.Thread(target=held.close).start()


def _bytes_being_freed(folder: Path) -> int:
    disk = folder.stat().st_dev
    return sum(each.st_blocks * 512 for each in _being_freed.copy() if each.st_dev == disk)


def in_units(size: float) -> str:
    """Return a count of bytes as people read it."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
