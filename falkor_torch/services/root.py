"""The funnel with no parent, which takes each round from its opening to its result."""

import asyncio
import contextlib
import functools
import json
import time

from falkor_torch.aggregation import Round, reconstruct
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.errors import FalkorError, ProtocolError
from falkor_torch.network.refusals import may_pass
from falkor_torch.network.remote import pauses
from falkor_torch.services.checked_files import DamagedError, reading
from falkor_torch.services.logs import Complaints
from falkor_torch.services.notices import Phase, Places, Plan
from falkor_torch.services.servers import Servers
from falkor_torch.services.station import ALIVE_SECONDS, Station
from falkor_torch.services.tensors import Model, Published, context_of, metadata_of
from falkor_torch.wire import Buffer


class Root:
    """Each phase is on the disk before anyone acts on it, so a restart takes up the same round."""

    def __init__(self, station: Station, servers: Servers) -> None:
        self.station = station
        self.servers = servers
        self._lock = asyncio.Lock()

    async def open(
        self,
        number: int,
        token: bytes,
        model: Buffer,
        sample: ClientSet | None,
        count: int,
        seconds: float,
    ) -> None:
        """Open a round, which closes with `count` clients (0 for all) or after `seconds`.

        The same `token` again is a retry, and changes nothing.
        """
        station, job = self.station, self.station.job
        context = await asyncio.to_thread(context_of, model)
        model_hash = await asyncio.to_thread(self._checked_hash, model)
        async with self._lock:
            latest = station.plan.number
            if (number, token) == (latest, station.plan.token):
                return
            self._check_between_rounds()
            if number <= latest:
                raise ProtocolError(f"round {latest} has been opened; use a higher number")
            await self._let_children_report()
            if number <= (highest := station.highest):
                raise ProtocolError(
                    f"a funnel has seen round {highest}, which the root's store has lost; "
                    f"pass number={highest + 1} to open_round"
                )
            tickets, clients = await self.servers.open_round(
                number, station.ledger.published.number
            )
            clients = clients if sample is None else clients & sample
            if len(clients) < job.min_clients:
                raise ProtocolError(
                    f"{len(clients):,} clients are {'' if sample is None else 'chosen and '}"
                    f"enrolled with every server, but the job has min_clients {job.min_clients:,}; "
                    "wait for more to join"
                )
            plan = Plan(
                number=number,
                context=context,
                model_hash=model_hash,
                tickets=tickets,
                admitted=clients.packed,
                sampled=sample is not None,
                nodes=station.living_nodes(),
                count=min(count or job.max_clients, len(clients)),
                deadline=time.time() + seconds,
                metadata=metadata_of(model),
                token=token,
            )
            await station.scribe.do(station.ledger.begin, plan, model)
            station.enter(Phase.OPEN, f"{len(clients):,} clients may upload")

    async def allot(self, number: int, leaf: bytes, wanted: Places) -> Places:
        """Set a leaf's part of `max_clients`."""
        return await self.station.scribe.do(self.station.ledger.allot, number, leaf, wanted)

    async def close(self, number: int) -> None:
        """Take no more uploads."""
        await self._move(number, {Phase.OPEN}, Phase.CLOSING)

    async def fail(self, number: int, reason: str) -> None:
        """End a round with no result."""
        await self._move(number, set(filter(lambda p: p.is_running, Phase)), Phase.FAILED, reason)

    async def finish(self) -> None:
        """Send the clients home."""
        self._check_between_rounds()
        ended = {Phase.IDLE, Phase.DONE, Phase.FAILED}
        await self._move(self.station.plan.number, ended, Phase.FINISHED)

    async def conduct(self) -> None:
        """Move each round on, for as long as the process lives."""
        station = self.station
        while True:
            await station.until_turn(lambda: station.phase.is_running)
            number = station.plan.number
            async with asyncio.TaskGroup() as group:
                work = group.create_task(self._see_through(number))
                await station.until_turn(functools.partial(self._is_over, number))
                work.cancel()

    async def _see_through(self, number: int) -> None:
        complaints, waits = Complaints(), pauses()
        while not self._is_over(number):
            try:
                try:
                    await self._advance(number)
                except FalkorError as error:
                    if may_pass(error) and not isinstance(error, DamagedError):
                        raise
                    await self.fail(number, str(error))
            except FalkorError as error:
                complaints.make(error)
                self.station.detail = str(error)
                await asyncio.sleep(next(waits))

    async def _advance(self, number: int) -> None:
        station, plan, job = self.station, self.station.plan, self.station.job
        if station.phase is Phase.OPEN:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(plan.deadline - time.time()):
                    await station.until(lambda: not station.is_open or self._has_enough())
            await self.close(number)
        elif station.phase is Phase.CLOSING:
            clients = len((await station.collect()).cohort)
            if clients < job.min_clients:
                abstained = f" and {station.abstained:,} abstained" * bool(station.abstained)
                raise ProtocolError(
                    f"{clients:,} clients uploaded in time{abstained}, but the job has min_clients "
                    f"{job.min_clients:,}; see the clients' and the funnels' logs, or give the "
                    "next round more clients or a later deadline"
                )
            await self._move(number, {Phase.CLOSING}, Phase.SEALED, f"{clients:,} clients")
        else:
            total = await station.scribe.do(station.ledger.total)
            round_ = await self._round_to_reconstruct(plan)
            shares = await self.servers.shares(total)
            result = await asyncio.to_thread(reconstruct, job, total, shares, model=round_)
            published = Published.of(job, number, result)
            if job.layout.metadata == "{}" and not job.works_on_shares:
                published.tensors._metadata = json.loads(plan.metadata)  # type: ignore[attr-defined]
            await station.scribe.do(station.ledger.publish, published.to_buffers())
            await self._move(number, {Phase.SEALED}, Phase.DONE)

    def _checked_hash(self, model: Buffer) -> bytes:
        """Refuse a model that the clients would, before the round opens."""
        return self.station.job.round(0, model=Model.from_bytes(model).state).id.model_hash

    async def _round_to_reconstruct(self, plan: Plan) -> Round | None:
        """Read the model back, if the mean has to be added to it."""
        station, job = self.station, self.station.job
        if job.updates == "changes" or job.works_on_shares:
            return None
        file = await station.scribe.do(station.ledger.open_model, plan.number)
        with file, reading(file.name):
            data = await asyncio.to_thread(file.read)
        return await asyncio.to_thread(lambda: plan.round_of(job, Model.from_bytes(data).state))

    async def _move(self, number: int, from_: set[Phase], to: Phase, detail: str = "") -> None:
        station = self.station
        async with self._lock:
            if station.plan.number == number and station.phase in from_:
                await station.scribe.do(station.ledger.enter, to, detail)
                station.enter(to, detail)

    async def _let_children_report(self) -> None:
        """Just after a start, a silent funnel may be alive and not have called yet."""
        station = self.station
        others = len({funnel.id for funnel in station.job.funnels} - {station.id})
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(station.started + ALIVE_SECONDS - time.monotonic()):
                await station.until(lambda: len(station.living_nodes()) == others)

    def _has_enough(self) -> bool:
        plan, clients = self.station.plan, self.station.clients
        return clients >= min(plan.count, len(plan.clients) - self.station.abstained)

    def _is_over(self, number: int) -> bool:
        return self.station.plan.number != number or not self.station.phase.is_running

    def _check_between_rounds(self) -> None:
        if self.station.phase.is_running:
            raise ProtocolError(
                f"round {self.station.plan.number} is still {self.station.phase}; "
                "wait for its result(), or call cancel_round()"
            )
