"""`falkor serve server`: a `Server` that only the job's coordinator can talk to."""

import asyncio
import functools
from collections.abc import Callable

import torch.distributed
from aiohttp import web
from torch import Tensor

from falkor_torch import distributed, labels, ops
from falkor_torch.aggregation import Answer, Cohort, Enrolment, Server
from falkor_torch.aggregation.answers import LeaveNeededError
from falkor_torch.aggregation.roster import RosterError
from falkor_torch.aggregation.windows import window_from, window_words
from falkor_torch.encoding.sections import TRAILER_WORDS, Section
from falkor_torch.errors import NetworkError, ProtocolError
from falkor_torch.network import blocking
from falkor_torch.network.refusals import ForbiddenError
from falkor_torch.network.remote import Caller
from falkor_torch.network.service import Call, Handler, Reply
from falkor_torch.services import sizes
from falkor_torch.services.background import BackgroundTask
from falkor_torch.services.config import ServerConfig
from falkor_torch.services.logs import log
from falkor_torch.services.messages import NO_ROUND
from falkor_torch.services.process import Process
from falkor_torch.services.release_routes import ReleaseRoutes
from falkor_torch.services.routes import digest_in, is_coordinator, number_in, send_buffers
from falkor_torch.wire import Buffer, bytes_of


def serve(config: ServerConfig) -> None:
    """Run a server until it is told to stop. Under torchrun, the other ranks work for rank 0."""
    if not torch.distributed.is_torchelastic_launched():
        blocking.run(_serve(config, None))
        return
    secret = config.identity.derive(labels.WORKERS + config.job.digest, 32)
    with distributed.workers(config.device, secret=secret) as mask_sum:
        if mask_sum is not None:
            blocking.run(_serve(config, functools.partial(_spread, mask_sum)))


def _spread(mask_sum: distributed.MaskSum, keys: Tensor, ivs: Tensor, n: int) -> Tensor:
    try:
        return mask_sum(keys, ivs, n)
    except ProtocolError as error:  # the root would fail the round, which a restart can finish
        raise NetworkError(str(error)) from None


async def _serve(config: ServerConfig, mask_sum: distributed.MaskSum | None) -> None:
    ops.zero_words(1, config.device)  # compile before anyone waits for it
    with Server(
        config.job,
        config.identity,
        device=config.device,
        store=config.store,
        roster=config.roster,
        mask_sum=mask_sum,
    ) as server:
        process = Process("server", config)
        routes, work = _Routes(process, server), []
        async with Caller(config.identity, config.job.digest) as caller:
            if config.job.works_on_shares:
                release = ReleaseRoutes(process.service, config, server, caller)
                routes.prepare_round = release.prepare_round
                routes.add("GET", "/ready", release.check_ready)
                routes.add("GET", "/releases/{attempt}/total", release.give_offset)
                routes.add("PUT", "/releases/{attempt}/total", release.start)
                routes.add("GET", "/releases/{attempt}", release.give_output)
                work.append(release.keep_tidy)
            await process.serve(*work)


class _Routes:
    def __init__(self, process: Process, server: Server) -> None:
        self.prepare_round: Callable[[], None] = lambda: None
        self._service = process.service
        self._server = server
        self._sharing = BackgroundTask[Buffer](), BackgroundTask[Buffer]()
        self._committing = BackgroundTask[Answer]()
        self._opened = NO_ROUND
        process.gauge("round", "The last round opened since the start", lambda: self._opened)
        self.add("POST", "/enrolments", self._enrol)
        self.add("GET", "/clients", self._list_clients)
        self.add("PUT", "/rounds/{number}", self._open_round)
        self.add("PUT", "/cohort", self._commit)
        self.add("GET", "/share", self._give_share)

    def add(self, method: str, path: str, handler: Handler) -> None:
        """Serve a path to the coordinator alone."""

        async def guarded(call: Call) -> Reply:
            if not is_coordinator(call, self._server.job):
                raise ForbiddenError("a server answers only the job's coordinator; call the root")
            try:
                return await handler(call)
            except RosterError as error:  # these two can be mended, so the root waits
                log.error("%s", error)
                raise NetworkError("its roster cannot be read; its log says why") from None
            except LeaveNeededError as error:
                raise ForbiddenError(str(error)) from None

        self._service.route(method, path, guarded)

    async def _enrol(self, call: Call) -> None:
        async with call.body(sizes.SMALL) as body:
            enrolment = Enrolment.from_bytes(body)
        await asyncio.to_thread(self._server.enrol, enrolment)
        log.info("enrolled client %s", enrolment.client.hex())

    async def _list_clients(self, call: Call) -> list[Buffer]:
        return [(await asyncio.to_thread(self._server.enrolled)).packed]

    async def _open_round(self, call: Call) -> list[Buffer]:
        """Reply with the round's ticket, and then the ids of its clients."""
        round_ = self._server.job.round(number_in(call, "number"))
        self.prepare_round()
        if (published := number_in(call, "published", NO_ROUND)) != NO_ROUND:
            await asyncio.to_thread(self._server.check_has_stepped, published)
        ticket = await asyncio.to_thread(self._server.ticket, round_.number)
        clients = await asyncio.to_thread(self._server.open_round, round_)
        self._opened = round_.number
        log.info("round %d is open to %d clients", round_.number, len(clients))
        return [ticket.value, clients.packed]

    async def _commit(self, call: Call) -> None:
        async with call.body(sizes.cohort(self._server.job)) as body:
            cohort = await asyncio.to_thread(Cohort.from_bytes, body)
        name = cohort.digest.hex()
        self._committing.start(name, lambda: asyncio.to_thread(self._answer, cohort))
        await self._committing.collect(name, call)

    def _answer(self, cohort: Cohort) -> Answer:
        answer = self._server.commit(cohort)
        log.info("answered round %d for %d clients", cohort.round.number, len(cohort))
        return answer

    async def _give_share(self, call: Call) -> web.StreamResponse:
        """Reply with a range of the words of the last answer."""
        job, cohort = self._server.job, digest_in(call, "cohort")
        start = number_in(call, "start", 0, job.words)
        longest = window_words(job) + TRAILER_WORDS
        span = Section(start, number_in(call, "stop", start, min(start + longest, job.words)))
        answer = await self._committing.collect(cohort.hex(), call)
        words = await self._start_sharing(answer, cohort, span).collect(
            f"{cohort.hex()} {span}", call
        )
        following = window_from(job, span.stop // job.sections[0].length)
        if following and following[0].start == span.stop:
            self._start_sharing(answer, cohort, Section(span.stop, following[-1].stop))
        return await send_buffers(call, [words])

    def _start_sharing(
        self, answer: Answer, cohort: bytes, span: Section
    ) -> BackgroundTask[Buffer]:
        """Two tasks take turns, so that one window is computed while the last one leaves."""
        task = self._sharing[span.start // window_words(self._server.job) % 2]
        work = functools.partial(asyncio.to_thread, lambda: bytes_of(answer.share(span)))
        task.start(f"{cohort.hex()} {span}", work)
        return task
