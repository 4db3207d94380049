"""The root's way from a sealed sum to a result's file.

For a mean it fetches the shares a window of sections at a time, and decodes one window while the
next arrives. The windows' files and a checkpoint let it go on after a restart. Nobody sees the file
before the whole sum has passed its check.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import Sequence

from torch import Tensor

from falkor_torch import ops
from falkor_torch.aggregation import Cohort, MaskedSum, MeanDecoder, reconstruct
from falkor_torch.aggregation.starts import starts_of
from falkor_torch.aggregation.windows import WINDOW_SECTIONS, window_from
from falkor_torch.encoding import Layout, Section
from falkor_torch.encoding.encoder import Starts
from falkor_torch.errors import IntegrityError
from falkor_torch.network.transfers import Progress
from falkor_torch.services.funnel.draft import DraftMean
from falkor_torch.services.funnel.running import RunningFunnel
from falkor_torch.services.funnel.servers import NoteFault, Servers
from falkor_torch.services.funnel.share_files import ShareFile
from falkor_torch.services.tensor_files import (
    FileBytes,
    ModelHead,
    ResultHead,
    TensorFile,
    digest_of,
)
from falkor_torch.storage import files
from falkor_torch.storage.blobs import FileBlob
from falkor_torch.wire import WORD_BYTES


async def write_result(funnel: RunningFunnel, servers: Servers, note_fault: NoteFault) -> bytes:
    """Put the sealed round's result in the store's draft, on the disk, and return its hash."""
    funnel.check_intact()
    cohort = await asyncio.to_thread(funnel.state.cohort)
    work = _Unmasking(funnel, cohort, servers, note_fault)
    draft = await (work.write_step() if funnel.job.works_on_shares else work.write_mean())
    digest, _ = await asyncio.gather(
        asyncio.to_thread(digest_of, draft), asyncio.to_thread(draft.sync)
    )
    funnel.files.vouch(draft, digest)
    return digest


class _Unmasking:
    def __init__(
        self,
        funnel: RunningFunnel,
        cohort: Cohort,
        servers: Servers,
        note_fault: NoteFault,
    ) -> None:
        self._funnel, self._job, self._cohort = funnel, funnel.job, cohort
        self._servers, self._note_fault = servers, note_fault
        self._plan, self._sum = funnel.state.plan, funnel.store.sum()
        self._folder = funnel.store.unmasking

    async def write_step(self) -> FileBlob:
        job, cohort = self._job, self._cohort
        # A server commits to the words that it is sent.
        await self._funnel.on_sections(self._sum.check)
        shares = await self._servers.outputs(cohort, self._sum, self._note_fault)

        def write() -> FileBlob:
            no_words = ops.zero_words(1, "cpu").expand(job.words)  # a step is opened without them
            step = reconstruct(job, MaskedSum(cohort, no_words), shares).step
            file = FileBlob.open(self._funnel.store.draft_result, writable=True)
            head = ResultHead(Layout.of(step), self._plan.number, len(cohort), weight=0)
            FileBytes(head, step).write_to(file)
            return file

        return await asyncio.to_thread(write)

    async def write_mean(self) -> FileBlob:
        starts = await self._starts()
        if any(self._folder.iterdir()):
            with contextlib.suppress(IntegrityError):  # a power cut may have spoilt those files
                return await self._decode(starts)
            files.discard(self._folder.iterdir())
        try:
            return await self._decode(starts)
        except IntegrityError:
            await self._funnel.on_sections(self._sum.check)  # names the cause, if that lies here
            raise

    async def _starts(self) -> Starts:
        job, plan = self._job, self._plan
        if job.updates == "changes":
            return ()
        file = await self._funnel.open_model(plan.number)
        return await asyncio.to_thread(
            lambda: starts_of(job, TensorFile.open(ModelHead, file).snapshot)
        )

    async def _decode(self, starts: Starts) -> FileBlob:
        codec = self._job.codec
        decoder = MeanDecoder(self._job, len(self._cohort), starts)
        # The weight comes first, as the draft's head has it. A single window has it at its end.
        is_long = len(codec.sections) > WINDOW_SECTIONS
        shares = await self._fetch([codec.counts] if is_long else codec.sections, "first")
        head = await self._funnel.on_sections(self._count_and_head, decoder, shares)
        draft = await self._funnel.on_sections(
            DraftMean, self._funnel.store, head, self._cohort, decoder
        )
        progress = Progress(f"unmasking round {self._plan.number}")

        def decode(shares: list[ShareFile]) -> None:
            for section in window_from(self._job, draft.sections):
                draft.add(self._parts(section, shares))
            if draft.sections < len(codec.sections):
                draft.checkpoint()
            progress.note(shares[0].window.stop * WORD_BYTES, codec.whole.stop * WORD_BYTES)

        if is_long:
            shares = await self._fetch_window(draft.sections)
        for first in range(draft.sections, len(codec.sections), WINDOW_SECTIONS):
            decoding = self._funnel.on_sections(decode, shares)
            try:
                shares = await self._fetch_window(first + WINDOW_SECTIONS)
            finally:
                await asyncio.shield(decoding)  # no thread may write on after this has ended
        return draft.file

    def _count_and_head(self, decoder: MeanDecoder, shares: list[ShareFile]) -> ResultHead:
        decoder.count(self._parts(self._job.codec.counts, shares))
        return ResultHead(self._layout(), self._plan.number, len(self._cohort), decoder.weight)

    def _layout(self) -> Layout:
        """A job from safetensors files knows no modules' versions, and takes the model's."""
        layout = self._job.layout
        if layout.metadata == "{}" != self._plan.metadata:
            return dataclasses.replace(layout, metadata=self._plan.metadata)
        return layout

    async def _fetch_window(self, first: int) -> list[ShareFile]:
        """Two files of each server take turns."""
        window = window_from(self._job, first)
        return await self._fetch(window, str(first // WINDOW_SECTIONS % 2)) if window else []

    async def _fetch(self, window: Sequence[Section], name: str) -> list[ShareFile]:
        span = Section(window[0].start, window[-1].stop)
        shares = [
            ShareFile(self._folder / f"share-{index}-{name}", self._cohort.digest, span)
            for index in range(len(self._job.servers))
        ]
        await self._servers.shares(self._cohort, span, shares, self._note_fault)
        return shares

    def _parts(self, section: Section, shares: list[ShareFile]) -> list[Tensor]:
        """The shares are added up here, so that memory does not grow with the servers."""
        start, stop = (word - shares[0].window.start for word in section)
        words = self._sum.read(section)
        for share in shares[1:]:
            ops.fold(share.words(start, stop), words)
        return [words, shares[0].words(start, stop)]
