"""`falkor serve server`: a `Server` that only the job's coordinator can talk to."""

import asyncio
import functools
from collections.abc import Awaitable
from pathlib import Path

import torch.distributed
from torch import Tensor

from falkor_torch import distributed, ops
from falkor_torch.aggregation import Cohort, Enrolment, Server, Share
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.aggregation.roster import read_roster
from falkor_torch.errors import ArgumentError, NetworkError, ProtocolError
from falkor_torch.network.refusals import ForbiddenError
from falkor_torch.network.remote import Caller
from falkor_torch.network.service import Call, Handler, Reply
from falkor_torch.services import sizes
from falkor_torch.services.config import ServerConfig
from falkor_torch.services.errand import Errand
from falkor_torch.services.logs import log
from falkor_torch.services.notices import NO_ROUND
from falkor_torch.services.process import Process
from falkor_torch.services.release_routes import ReleaseRoutes
from falkor_torch.services.requests import is_coordinator, number_in
from falkor_torch.wire import Buffer


def serve(config: ServerConfig) -> None:
    """Run a server until it is told to stop. Under torchrun, the other ranks work for rank 0."""
    if not torch.distributed.is_torchelastic_launched():
        asyncio.run(_serve(config, None))
        return
    secret = config.identity.derive(b"falkor/v1/workers" + config.job.digest, 32)
    with distributed.workers(config.device, secret=secret) as mask_sum:
        if mask_sum is not None:
            asyncio.run(_serve(config, functools.partial(_spread, mask_sum)))


def _spread(mask_sum: distributed.MaskSum, keys: Tensor, ivs: Tensor, n: int) -> Tensor:
    try:
        return mask_sum(keys, ivs, n)
    except ProtocolError as error:  # the root would fail the round, which a restart can finish
        raise NetworkError(str(error)) from None


async def _serve(config: ServerConfig, mask_sum: distributed.MaskSum | None) -> None:
    roster = _LiveRoster(config.roster)
    ops.zero_words(1, config.device)  # compile before anyone waits for it
    if not config.store.exists():
        log.warning(
            "starting an empty store at %s. If this identity has served this job before, stop, "
            "and find that store.",
            config.store,
        )
    with Server(
        config.job,
        config.identity,
        device=config.device,
        store=config.store,
        roster=roster,
        mask_sum=mask_sum,
    ) as server:
        process = Process("server", config)
        routes = _Routes(process, server)
        async with Caller(config.identity, config.job.digest) as caller:
            if config.job.works_on_shares:
                release = ReleaseRoutes(process.service, config, server, caller)
                routes.add("GET", "/ready", release.check_ready)
                routes.add("PUT", "/releases/{attempt}", release.start)
                routes.add("GET", "/releases/{attempt}", release.give_output)
            await process.serve()


class _LiveRoster:
    """Reads the file again whenever it has changed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._read = functools.lru_cache(1)(lambda version: ClientSet.of(read_roster(path)))
        read_roster(path)  # a mistake at the start stops the server, with its line

    def __call__(self) -> ClientSet:
        try:
            facts = self._path.stat()
            return self._read((facts.st_ino, facts.st_ctime_ns, facts.st_size))
        except (OSError, ArgumentError) as error:
            log.error("%s", error)
            raise NetworkError("its roster cannot be read; its log says why") from None


class _Routes:
    def __init__(self, process: Process, server: Server) -> None:
        self._service = process.service
        self._server = server
        self._sharing = Errand[Share]()
        self._opened = NO_ROUND
        process.gauge("round", "The last round opened since the start", lambda: self._opened)
        self.add("POST", "/enrolments", self._enrol)
        self.add("GET", "/clients", self._list_clients)
        self.add("PUT", "/rounds/{number}", self._open_round)
        self.add("POST", "/shares", self._share)

    def add(self, method: str, path: str, handler: Handler) -> None:
        """Serve a path to the coordinator alone."""

        def guarded(call: Call) -> Awaitable[Reply]:
            if not is_coordinator(call, self._server.job):
                raise ForbiddenError("a server answers only the job's coordinator; call the root")
            return handler(call)

        self._service.route(method, path, guarded)

    async def _enrol(self, call: Call) -> None:
        async with call.body(sizes.SMALL) as body:
            enrolment = Enrolment.from_bytes(body)
        await asyncio.to_thread(self._server.enrol, enrolment)
        log.info("enrolled client %s", enrolment.client.hex())

    async def _list_clients(self, call: Call) -> list[Buffer]:
        return [(await asyncio.to_thread(self._server.enrolled)).packed]

    async def _open_round(self, call: Call) -> list[Buffer]:
        round_ = self._server.job.round(number_in(call, "number"))
        clients = await asyncio.to_thread(self._server.open_round, round_)
        self._opened = round_.number
        log.info("round %d is open to %d clients", round_.number, len(clients))
        return [clients.packed]

    async def _share(self, call: Call) -> list[Buffer]:
        async with call.body(sizes.cohort(self._server.job)) as body:
            cohort = Cohort.from_bytes(body)
        name = cohort.digest.hex()
        self._sharing.start(name, lambda: asyncio.to_thread(self._server.share, cohort))
        share = await self._sharing.collect(name, call)
        log.info("answered round %d for %d clients", cohort.round.number, len(cohort))
        return await asyncio.to_thread(share.to_buffers)
