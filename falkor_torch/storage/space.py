"""Whether a disk has room."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from falkor_torch.errors import StoreError
from falkor_torch.storage.files import bytes_being_freed, reporting_errors


def usable_space(folder: Path, reusable: Iterable[Path]) -> int:
    """Return the free bytes of a folder's disk, and those that some files or folders hold now."""
    with reporting_errors(folder):
        space = bytes_being_freed(folder) + shutil.disk_usage(folder).free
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


def in_units(size: float) -> str:
    """Return a count of bytes as people read it."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
