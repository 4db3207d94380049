"""A funnel's sum on the disk: the words of a few files, which are added up as they are read."""

from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor

from falkor_torch import ops, wire
from falkor_torch.encoding import Section
from falkor_torch.services.stage import Staged
from falkor_torch.storage.blobs import DamagedError
from falkor_torch.storage.direct import DirectFile


class StoredSum:
    """The sum of its `terms`. Damage in one calls for the `cure`."""

    def __init__(self, terms: Sequence[Staged], sections: Sequence[Section], cure: str) -> None:
        self.terms = tuple(terms)
        self.sections = sections
        self._cure = cure

    def checksums(self) -> ops.Checksums:
        """Return those that its words have, if no file is damaged."""
        return ops.Checksums().plus(*(term.checksums for term in self.terms))

    def chunk(self, index: int) -> Tensor:
        """Return one of the sections."""
        return self.read(self.sections[index])

    def read(self, section: Section) -> Tensor:
        """Return some words. It needs a term."""
        words = self._read(self.terms[0], section)
        for term in self.terms[1:]:
            ops.fold(self._read(term, section), words)
        return words

    def write(self, path: Path, is_wanted: Callable[[], bool] = lambda: True) -> Staged | None:
        """Put the sum in one file, on the disk. Give up as soon as that is not wanted."""
        file, checksums = DirectFile.open(path, writable=True), ops.Checksums()
        for section in self.sections:
            if not is_wanted():
                return None
            words = self.read(section)
            checksums = checksums.plus(ops.fold(words, position=section.start))
            file.write(wire.bytes_of(words), section.start * wire.WORD_BYTES)
        if checksums != self.checksums():
            self.check()
            raise DamagedError(f"a file in {path.parent} was misread; {self._cure}")
        file.sync()
        return Staged(path, checksums)

    def check(self) -> None:
        """Read every file, and name one that is damaged."""
        for term in self.terms:
            found = (
                ops.fold(self._read(term, each), position=each.start) for each in self.sections
            )
            if ops.Checksums.plus(*found) != term.checksums:
                raise self._damaged(term)

    def check_sizes(self) -> None:
        """Name a file that is lost or cut short."""
        last_word = Section(self.sections[-1].stop - 1, self.sections[-1].stop)
        for term in self.terms:
            self._read(term, last_word)

    def _read(self, term: Staged, section: Section) -> Tensor:
        try:
            if term.path.exists():
                return DirectFile.open(term.path).words(*section)
        except DamagedError:
            pass
        raise self._damaged(term)

    def _damaged(self, term: Staged) -> DamagedError:
        return DamagedError(f"{term.path} is damaged; {self._cure}")
