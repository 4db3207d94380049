"""The file of a mean while the root decodes it, and the checkpoint from which that can go on."""

import contextlib
import zlib
from collections.abc import Sequence

from torch import Tensor

from falkor_torch import ops, wire
from falkor_torch.aggregation import Cohort, MeanDecoder
from falkor_torch.encoding.codec import read_pieces
from falkor_torch.errors import ProtocolError
from falkor_torch.services.funnel.store import FunnelStore
from falkor_torch.services.messages import Checkpoint
from falkor_torch.services.tensor_files import ResultHead, TensorFile
from falkor_torch.storage import files
from falkor_torch.storage.blobs import FileBlob


class DraftMean:
    """It takes up what an earlier one left, if that is whole and of the same cohort.

    Attributes:
        sections: How many are in it.
    """

    def __init__(
        self, store: FunnelStore, head: ResultHead, cohort: Cohort, decoder: MeanDecoder
    ) -> None:
        self.file = FileBlob.open(store.draft_result, writable=True)
        self._checkpoint_file = store.unmasking / "checkpoint"
        self._cohort = cohort.digest
        self._decoder = decoder
        self._tensors = TensorFile.create(head, self.file)
        if (done := self._last_checkpoint()) is None:
            self.file.truncate(0)
            self._tensors, done = (
                TensorFile.create(head, self.file),
                Checkpoint(cohort=self._cohort),
            )
        self.sections, self._crc32 = done.sections, done.crc32
        decoder.checksums = ops.Checksums(*done.checksums)

    def add(self, parts: Sequence[Tensor]) -> None:
        """Decode the next section from its parts."""
        section = self._decoder.codec.sections[self.sections]
        for piece, mean in self._decoder.decode(section, parts):
            self._tensors.write(piece.entry, piece.start * mean.itemsize, mean)
            self._crc32 = zlib.crc32(wire.bytes_of(mean), self._crc32)
        self.sections += 1

    def checkpoint(self) -> None:
        """Put what is here on the disk, and then say so. A restart must not forget a refusal."""
        if self._decoder.refusal is not None:
            return
        self.file.sync()
        done = Checkpoint(
            cohort=self._cohort,
            sections=self.sections,
            checksums=self._decoder.checksums,
            crc32=self._crc32,
        )
        with files.reporting_errors(self._checkpoint_file.parent):
            files.write_whole(self._checkpoint_file, [done.to_bytes()], replace=True)

    def _last_checkpoint(self) -> Checkpoint | None:
        with contextlib.suppress(OSError, ProtocolError):
            done, codec = (
                Checkpoint.from_bytes(self._checkpoint_file.read_bytes()),
                self._decoder.codec,
            )
            tensors, crc32 = list(self._tensors.snapshot.values()), 0
            for section in codec.sections[:-1][: done.sections]:
                for mean in read_pieces(codec.pieces(section), tensors):
                    crc32 = zlib.crc32(wire.bytes_of(mean), crc32)
            is_ours = done.cohort == self._cohort and done.sections < len(codec.sections)
            return done if is_ours and done.crc32 == crc32 else None
        return None
