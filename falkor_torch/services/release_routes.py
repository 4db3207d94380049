"""What a server does for a job that works on shares."""

import asyncio
import contextlib

from aiohttp import web

from falkor_torch.aggregation import MaskedSum, Server, Share
from falkor_torch.aggregation.needs import needs_of
from falkor_torch.errors import DropoutError, StoreError
from falkor_torch.network import Peer, PeerLinks
from falkor_torch.network.refusals import GoneError
from falkor_torch.network.remote import Caller, Remote
from falkor_torch.network.service import Call, Service
from falkor_torch.services.background import BackgroundTask
from falkor_torch.services.config import ServerConfig
from falkor_torch.services.logs import log
from falkor_torch.services.routes import bytes_in, digest_in, send_buffers, sum_size_in
from falkor_torch.services.staging import Staging
from falkor_torch.storage.blobs import FileBlob
from falkor_torch.storage.space import check_space
from falkor_torch.wire import Buffer


class ReleaseRoutes:
    """The root names each attempt. A server dials the dealer and the servers before it."""

    def __init__(
        self, service: Service, config: ServerConfig, server: Server, caller: Caller
    ) -> None:
        job = config.job
        assert job.dealer is not None
        assert config.dealer is not None
        self._config = config
        self._server = server
        self._links = PeerLinks(service)
        self._folder = config.store.with_name(f"{config.store.name}.total")
        self._totals = Staging(self._folder, job.words)
        self._releasing = BackgroundTask[Share]()
        self._dealer = Remote(caller, "the dealer", job.dealer, config.dealer)
        self._peers = {
            index: Peer(key, str(address) if index < server.index else None)
            for index, (key, address) in enumerate(zip(job.servers, config.servers, strict=True))
            if index != server.index
        } | {len(job.servers): Peer(job.dealer, str(config.dealer))}

    def prepare_round(self) -> None:
        """Delete the last round's total, and refuse a round that this server could not store."""
        self._totals.drop_abandoned(0)
        need = needs_of(self._config.job)["server"].disk
        check_space(self._folder, need, reusable=[self._config.store, self._folder])

    async def keep_tidy(self) -> None:
        """Delete a total that the root no longer asks about, as when its round was cancelled."""
        while True:
            await asyncio.sleep(self._config.patience_seconds / 4)
            with contextlib.suppress(StoreError):
                self._totals.drop_abandoned(self._config.patience_seconds)

    async def check_ready(self, call: Call) -> None:
        """Spare the root from sending a total while the dealer is away."""
        await self._dealer.request("GET", "/ready")

    async def give_offset(self, call: Call) -> list[Buffer]:
        """Tell how much of a total is here, from this attempt or an earlier one."""
        return await self._totals.offset(call, digest_in(call, "cohort").hex())

    async def start(self, call: Call) -> None:
        """Take a total, and begin."""
        attempt, cohort = bytes_in(call, "attempt").hex(), digest_in(call, "cohort")
        job, root = self._config.job, call.caller
        size = sum_size_in(call, job)
        async with self._totals.receiving(call, cohort.hex(), size) as staged:
            found = await self._totals.cohort_of(root, staged, cohort)
            words = await asyncio.to_thread(FileBlob.open(staged.path).words, 0, job.words)
        total = MaskedSum(found, words)
        self._releasing.start(attempt, lambda: self._release(attempt, total, root))

    async def give_output(self, call: Call) -> web.StreamResponse:
        """Reply once the program has ended."""
        output = await self._releasing.collect(bytes_in(call, "attempt").hex(), call)
        return await send_buffers(call, output.to_buffers())

    async def _release(self, attempt: str, total: MaskedSum, root: bytes) -> Share:
        program = await asyncio.to_thread(self._server.release, total)
        me, patience = self._server.index, self._config.patience_seconds
        try:
            output = await self._links.run(program, me, self._peers, attempt, patience)
        except DropoutError as error:  # the root would fail the round, which a retry can finish
            raise GoneError(str(error)) from None
        self._totals.drop(root)
        log.info("released round %d for %d clients", total.cohort.round.number, len(total.cohort))
        return output
