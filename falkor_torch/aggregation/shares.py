"""A server's share of a cohort that it has committed to, a range at a time."""

from torch import Tensor

from falkor_torch import ops
from falkor_torch.aggregation.job import Job
from falkor_torch.encoding import Section
from falkor_torch.encoding.encoder import Masks
from falkor_torch.encoding.sections import sections_touching
from falkor_torch.errors import ArgumentError, check_type
from falkor_torch.ops.masks import MaskSum, advanced


class Answer:
    """From `Server.commit`. It gives the same words however often, and in whatever order."""

    def __init__(
        self, job: Job, masks: Masks, noise_key: bytes | None, mask_sum: MaskSum | None
    ) -> None:
        self._job = job
        self._masks = masks
        self._noise_key = noise_key
        self._mask_sum = mask_sum
        self._noise_checksums: dict[Section, ops.Checksums] = {}

    def share(self, section: Section) -> Tensor:
        """Return a range of the share's words, such as one of `job.sections`.

        With `privacy`, ask for the last words last: their checksums cover the noise in all others,
        and any that has not been drawn by then is drawn just for that.
        """
        check_type("section", section, Section)
        if not 0 <= section.start <= section.stop <= self._job.words:
            raise ArgumentError(f"{section} is not within the job's {self._job.words:,} words")
        words = self._negated_masks(section)
        if self._noise_key is not None:
            self._add_noise(words, section)
        return words

    def _negated_masks(self, section: Section) -> Tensor:
        keys, ivs = self._masks
        if self._mask_sum is None:
            return ops.negated_mask_sum(keys, ivs, section.length, section.start)
        blocks, skipped = divmod(section.start, 2)
        return self._mask_sum(keys, advanced(ivs, blocks), skipped + section.length)[
            skipped:
        ].neg_()

    def _add_noise(self, words: Tensor, section: Section) -> None:
        codec = self._job.codec
        for each in sections_touching(codec.sections, section):
            noisy = each.within(codec.payload)
            wanted = noisy.within(section)
            noise = self._noise(wanted).to(words.device)
            checksums = ops.fold(noise, wanted.of(words, section.start), wanted.start)
            if wanted == noisy:
                self._noise_checksums[noisy] = checksums
        checks = Section(codec.counts.stop, codec.whole.stop)
        if (wanted := checks.within(section)).length:
            every = (self._checksums_of(each.within(codec.payload)) for each in codec.sections)
            found = words.new_tensor(ops.Checksums.plus(*every))
            wanted.of(words, section.start).add_(wanted.of(found, checks.start))

    def _checksums_of(self, noisy: Section) -> ops.Checksums:
        if noisy not in self._noise_checksums:
            self._noise_checksums[noisy] = ops.fold(self._noise(noisy), position=noisy.start)
        return self._noise_checksums[noisy]

    def _noise(self, section: Section) -> Tensor:
        privacy, key = self._job.privacy, self._noise_key
        assert privacy is not None
        assert key is not None
        return privacy.noise(key, self._job.codec, section)

    def __repr__(self) -> str:
        return f"Answer({len(self._masks[0]):,} clients)"
