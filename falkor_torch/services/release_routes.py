"""What a server does for a job that works on shares."""

import asyncio

from falkor_torch.aggregation import MaskedSum, Server, Share
from falkor_torch.errors import DropoutError, NetworkError
from falkor_torch.network import Peer, PeerLinks
from falkor_torch.network.remote import Caller, Remote
from falkor_torch.network.service import Call, Service
from falkor_torch.services import sizes
from falkor_torch.services.config import ServerConfig
from falkor_torch.services.errand import Errand
from falkor_torch.services.logs import log
from falkor_torch.services.requests import bytes_in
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
        self._releasing = Errand[Share]()
        self._dealer = Remote(caller, "the dealer", job.dealer, config.dealer)
        self._peers = {
            index: Peer(key, str(address) if index < server.index else None)
            for index, (key, address) in enumerate(zip(job.servers, config.servers, strict=True))
            if index != server.index
        } | {len(job.servers): Peer(job.dealer, str(config.dealer))}

    async def check_ready(self, call: Call) -> None:
        """Spare the root from sending a total while the dealer is away."""
        await self._dealer.request("GET", "/ready")

    async def start(self, call: Call) -> None:
        """Take a total, and begin."""
        attempt = bytes_in(call, "attempt").hex()
        async with call.body(sizes.masked_sum(self._config.job)) as body:
            total = await asyncio.to_thread(MaskedSum.from_bytes, body)
        self._releasing.start(attempt, lambda: self._release(attempt, total))

    async def give_output(self, call: Call) -> list[Buffer]:
        """Reply once the program has ended."""
        output = await self._releasing.collect(bytes_in(call, "attempt").hex(), call)
        return output.to_buffers()

    async def _release(self, attempt: str, total: MaskedSum) -> Share:
        program = await asyncio.to_thread(self._server.release, total)
        me, patience = self._server.index, self._config.patience_seconds
        try:
            output = await self._links.run(program, me, self._peers, attempt, patience)
        except DropoutError as error:  # the root would fail the round, which a retry can finish
            raise NetworkError(str(error)) from None
        log.info("released round %d for %d clients", total.cohort.round.number, len(total.cohort))
        return output
