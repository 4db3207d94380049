"""The funnel with no parent, which takes each round from its opening to its result."""

import asyncio
import contextlib
import functools
import time
from typing import NamedTuple

from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.errors import FalkorError, ProtocolError
from falkor_torch.network.refusals import GoneError, is_transient
from falkor_torch.network.retries import FaultLog, retry
from falkor_torch.network.service import Call
from falkor_torch.services.background import BackgroundTask
from falkor_torch.services.funnel.children import ALIVE_SECONDS
from falkor_torch.services.funnel.running import RunningFunnel
from falkor_torch.services.funnel.servers import Servers
from falkor_torch.services.funnel.unmasking import write_result
from falkor_torch.services.messages import Phase, Places, Plan
from falkor_torch.services.staging import Staging
from falkor_torch.services.tensor_files import ModelHead, TensorFile, digest_of
from falkor_torch.storage.blobs import DamagedError, FileBlob


class Opening(NamedTuple):
    """What the coordinator asks for.

    Attributes:
        token: The same one again is a retry, and changes nothing.
        context: The hash of the model's file.
        quota: With how many clients the round closes, or 0 for all.
        seconds: After how long it closes at the latest.
    """

    number: int
    token: bytes
    context: bytes
    sample: ClientSet | None
    quota: int
    seconds: float


class Root:
    """Each phase is on the disk before anyone acts on it, so a restart takes up the same round."""

    def __init__(self, funnel: RunningFunnel, servers: Servers) -> None:
        self.funnel = funnel
        self.servers = servers
        self._state = funnel.state
        self._started = time.monotonic()
        self._opening = BackgroundTask[None]()
        self._faults = FaultLog()

    async def open(self, opening: Opening, models: Staging, call: Call) -> None:
        """Open a round with the model that its caller has staged. Reading that may take long."""
        name = opening.token.hex()
        self._opening.start(name, lambda: self._open(opening, models, call.caller))
        await self._opening.collect(name, call)

    async def allot(self, number: int, leaf: bytes, wanted: Places) -> Places:
        """Set a leaf's part of `max_clients`."""
        decide = functools.partial(self._state.allot, number, leaf, wanted)
        return await self.funnel.committer.commit_and_reply(decide)

    async def fail(self, number: int, reason: str) -> None:
        """End a round with no result."""
        await self.funnel.committer.commit(lambda: self._state.fail(number, reason))

    async def conduct(self) -> None:
        """Move each round on, for as long as the process lives."""
        funnel, state = self.funnel, self._state
        while True:
            await funnel.until_turn(lambda: state.phase.is_running)
            number, self._faults = state.plan.number, FaultLog()
            async with asyncio.TaskGroup() as group:
                attempt = functools.partial(self._see_through, number)
                work = group.create_task(retry(attempt, self._note_fault))
                await funnel.until_turn(functools.partial(self._is_over, number))
                work.cancel()

    async def _open(self, opening: Opening, models: Staging, coordinator: bytes) -> None:
        state, job = self._state, self.funnel.job
        path = models.path_of(coordinator, opening.context.hex())
        file = FileBlob.open(path) if path.exists() else None
        if file is None:
            raise self._lacks_model(models, coordinator)
        checking = self.funnel.on_sections(self._checked_model, file)
        digest, _ = await asyncio.gather(
            asyncio.to_thread(digest_of, file), asyncio.wait([checking])
        )
        if digest != opening.context:
            checking.exception()  # which the damage explains
            raise self._lacks_model(models, coordinator)
        model_hash, metadata = checking.result()
        self.funnel.files.vouch(file, opening.context)
        await self._let_children_report()
        # In the committer's order, as new tickets would cancel those of a round that is opening.
        is_new = functools.partial(state.wants_round, opening.number, opening.token)
        if not await self.funnel.committer.commit_and_reply(lambda: ([], is_new())):
            return
        tickets, clients = await self.servers.open_round(opening.number, state.published.number)
        clients = clients if opening.sample is None else clients & opening.sample
        if len(clients) < job.min_clients:
            raise ProtocolError(
                f"{len(clients):,} clients are {'' if opening.sample is None else 'chosen and '}"
                f"enrolled with every server, but the job has min_clients {job.min_clients:,}; "
                "wait for more to join"
            )
        plan = Plan(
            number=opening.number,
            context=opening.context,
            model_hash=model_hash,
            tickets=tickets,
            admitted=clients.packed,
            sampled=opening.sample is not None,
            nodes=state.status().funnels,
            count=min(opening.quota or job.max_clients, len(clients)),
            deadline=time.time() + opening.seconds,
            model_bytes=file.size,
            metadata=metadata,
            token=opening.token,
        )
        await self.funnel.committer.commit(lambda: state.open(plan))
        models.hand_over(coordinator)

    def _lacks_model(self, models: Staging, coordinator: bytes) -> GoneError:
        models.drop(coordinator)
        return GoneError("it lacks the round's model, or that was damaged or changed on its way")

    def _checked_model(self, file: FileBlob) -> tuple[bytes, str]:
        """Refuse a model that the clients would. Return its hash, and its modules' versions."""
        model = TensorFile.open(ModelHead, file)
        model_hash = self.funnel.job.round(0, model=model.snapshot).id.model_hash
        file.sync()
        return model_hash, model.head.layout.metadata

    async def _see_through(self, number: int) -> None:
        try:
            while not self._is_over(number):
                await self._advance(number)
        except FalkorError as error:
            if is_transient(error) and not isinstance(error, DamagedError):
                raise
            await self.fail(number, str(error))

    async def _advance(self, number: int) -> None:
        funnel, state = self.funnel, self._state
        if state.phase is Phase.OPEN:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(state.plan.deadline - time.time()):
                    await funnel.until(lambda: not state.is_open or state.has_enough)
            await funnel.committer.commit(lambda: state.close(number))
        elif state.phase is Phase.CLOSING:
            await funnel.fix_sum(number)
        else:
            digest = await write_result(funnel, self.servers, self._note_fault)
            await funnel.committer.commit(lambda: state.publish(number, digest))

    def _note_fault(self, error: FalkorError) -> None:
        self._faults.note(error)
        self._state.detail = str(error)

    async def _let_children_report(self) -> None:
        """Just after a start, a silent funnel may be alive and not have called yet."""
        state = self._state
        others = len({funnel.id for funnel in state.job.funnels} - {state.id})
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._started + ALIVE_SECONDS - time.monotonic()):
                await self.funnel.until(lambda: len(state.status().funnels) == others)

    def _is_over(self, number: int) -> bool:
        return self._state.plan.number != number or not self._state.phase.is_running
