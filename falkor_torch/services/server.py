"""`falkor serve server`: a `Server` that only the job's coordinator can talk to."""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch.distributed

from falkor_torch import distributed, ops
from falkor_torch.aggregation import Cohort, Enrolment, Server, Share
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.aggregation.roster import read_roster
from falkor_torch.errors import ArgumentError, NetworkError
from falkor_torch.network.refusals import BusyError, ForbiddenError
from falkor_torch.network.service import Call
from falkor_torch.services import sizes
from falkor_torch.services.config import ServerConfig
from falkor_torch.services.notices import number_in
from falkor_torch.services.process import Process, log
from falkor_torch.wire import Buffer


def serve(config: ServerConfig) -> None:
    """Run a server until it is told to stop. Under torchrun, the other ranks work for rank 0."""
    if not torch.distributed.is_torchelastic_launched():
        asyncio.run(_serve(config, None))
        return
    secret = config.identity.derive(b"falkor/v1/workers" + config.job.digest, 32)
    with distributed.workers(config.device, secret=secret) as mask_sum:
        if mask_sum is not None:
            asyncio.run(_serve(config, mask_sum))


async def _serve(config: ServerConfig, mask_sum: distributed.MaskSum | None) -> None:
    roster = _LiveRoster(config.roster)
    ops.zero_words(1, config.device)  # compile before anyone waits for it
    if not config.store.exists():
        log.warning(
            "starting an empty store at %s. If this identity has served this job before, stop, "
            "and find that store.",
            config.store,
        )
    with (
        Server(
            config.job,
            config.identity,
            device=config.device,
            store=config.store,
            roster=roster,
            mask_sum=mask_sum,
        ) as server,
        ThreadPoolExecutor(1) as worker,
    ):
        process = Process("server", config)
        _Routes(process, server, worker)
        await process.serve()


class _LiveRoster:
    """Reads the file again whenever it has changed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._read = functools.lru_cache(1)(lambda version: ClientSet.of(read_roster(path)))
        read_roster(path)

    def __call__(self) -> ClientSet:
        try:
            facts = self._path.stat()
            return self._read((facts.st_ino, facts.st_ctime_ns, facts.st_size))
        except (OSError, ArgumentError) as error:
            log.error("%s", error)
            raise NetworkError("its roster cannot be read; its log says why") from None


class _Routes:
    def __init__(self, process: Process, server: Server, worker: ThreadPoolExecutor) -> None:
        self._server = server
        self._worker = worker
        self._computing: tuple[bytes, asyncio.Future[Share]] | None = None
        self._answered = -1
        process.gauge("round", "The last round answered since the start", lambda: self._answered)
        process.service.route("POST", "/enrolments", self._enrol)
        process.service.route("GET", "/clients", self._list_clients)
        process.service.route("PUT", "/rounds/{number}", self._open_round)
        process.service.route("POST", "/shares", self._share)

    async def _enrol(self, call: Call) -> None:
        self._check_caller(call)
        async with call.body(sizes.SMALL) as body:
            enrolment = Enrolment.from_bytes(body)
        await asyncio.to_thread(self._server.enrol, enrolment)
        log.info("enrolled client %s", enrolment.client.hex())

    async def _list_clients(self, call: Call) -> list[Buffer]:
        self._check_caller(call)
        return [(await asyncio.to_thread(self._server.enrolled)).packed]

    async def _open_round(self, call: Call) -> list[Buffer]:
        self._check_caller(call)
        round_ = self._server.job.round(number_in(call, "number"))
        clients = await asyncio.to_thread(self._server.open_round, round_)
        log.info("round %d is open to %d clients", round_.number, len(clients))
        return [clients.packed]

    async def _share(self, call: Call) -> list[Buffer]:
        """Answer when the share is ready. The work goes on while the caller asks again."""
        self._check_caller(call)
        async with call.body(sizes.cohort(self._server.job)) as body:
            cohort = Cohort.from_bytes(body)
        if self._computing is None or self._computing[0] != cohort.digest:
            if self._computing is not None and not self._computing[1].done():
                raise BusyError("the server is working on another cohort")
            work = self._worker.submit(self._server.share, cohort)
            self._computing = cohort.digest, asyncio.wrap_future(work)
        computing = self._computing
        async with call.waiting("the share is not ready yet"):
            await asyncio.wait([computing[1]])
        if self._computing is computing:
            self._computing = None
        share = computing[1].result()
        self._answered = cohort.round.number
        log.info("answered round %d for %d clients", cohort.round.number, len(cohort))
        return await asyncio.to_thread(share.to_buffers)

    def _check_caller(self, call: Call) -> None:
        coordinator = self._server.job.coordinator
        if coordinator is None or call.caller != coordinator.id:
            raise ForbiddenError(
                "a server answers only the job's coordinator; call the root funnel"
            )
