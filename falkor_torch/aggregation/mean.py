"""The default output: servers hand out their shares, and whoever has them all opens the mean."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor
from typing_extensions import override

from falkor_torch.aggregation.messages import MaskedSum
from falkor_torch.aggregation.output import Output
from falkor_torch.aggregation.result import MeanResult, Result
from falkor_torch.aggregation.round import Round
from falkor_torch.encoding import Model, Section
from falkor_torch.encoding.codec import Piece
from falkor_torch.encoding.decoder import Decoder
from falkor_torch.encoding.encoder import Starts
from falkor_torch.errors import ArgumentError, ProtocolError

if TYPE_CHECKING:
    from falkor_torch.aggregation.job import Job
    from falkor_torch.aggregation.server import Server


class MeanDecoder(Decoder):
    """Decodes a job's mean, and mends or refuses what its noise has spoilt.

    Attributes:
        refusal: What the last section will raise, unless the sum fails its check and explains it.
    """

    def __init__(self, job: Job, clients: int, starts: Starts) -> None:
        super().__init__(job.codec, clients, starts)
        self.refusal: ProtocolError | None = None
        self._job = job

    @override
    def _decode(
        self, section: Section, parts: Sequence[Tensor], pieces: list[Piece], means: list[Tensor]
    ) -> None:
        super()._decode(section, parts, pieces, means)
        job = self._job
        if job.privacy is None:
            return
        for piece, mean in zip(pieces, means, strict=True):
            name, _, dtype = job.layout.entries[piece.entry]
            self.refusal = self.refusal or job.privacy.refusal_of(name, mean)
            # Noise can make a variance negative, and the model would then give NaN.
            if job.updates == "models" and name.endswith("running_var") and not dtype.is_complex:
                mean.copy_(mean.double().clamp_(min=0))
        if self.refusal is not None and section.stop == job.words:
            raise self.refusal


class Mean(Output):
    """The weighted mean of the updates."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.share_words = job.words

    @override
    def open(
        self, total: MaskedSum, shares: Sequence[Tensor], model: Model | Round | None
    ) -> Result:
        parts = [total.words.contiguous(), *shares]
        return self._open(total, model, [self.job.codec.whole], lambda _: parts)

    @override
    def ask(self, servers: Sequence[Server], total: MaskedSum) -> Callable[[], Result]:
        answers = [server.commit(total.cohort) for server in servers]

        def parts_of(section: Section) -> list[Tensor]:
            return [section.of(total.words), *(answer.share(section) for answer in answers)]

        return lambda: self._open(total, None, self.job.sections, parts_of)

    def _open(
        self,
        total: MaskedSum,
        model: Model | Round | None,
        sections: Sequence[Section],
        parts_of: Callable[[Section], Sequence[Tensor]],
    ) -> Result:
        decoder = MeanDecoder(self.job, len(total.cohort), self._starts(total, model))
        mean = decoder.mean(sections, parts_of)
        return MeanResult(mean, decoder.clients, decoder.weight)

    def _starts(self, total: MaskedSum, model: Model | Round | None) -> Starts:
        job, round_, starts = self.job, total.cohort.round, total.starts
        if starts is None and model is not None and round_.model_hash and job.updates == "models":
            given = model if isinstance(model, Round) else job.round(round_.number, model=model)
            if given.job != job or given.model_hash != round_.model_hash:
                raise ArgumentError(
                    f"model= is not the model that round {round_.number} started from. If that has "
                    "been trained in place since, pass the round, which has a copy: model=round_"
                )
            starts = given.starts
        return Round(job, round_, starts).checked_starts()
