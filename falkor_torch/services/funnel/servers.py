"""The job's servers, as the root sees them."""

import asyncio
import functools
import operator
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import TypeAlias, TypeVar

from falkor_torch.aggregation import Cohort, Enrolment, Job, Share
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.aggregation.ticket import TICKET_BYTES
from falkor_torch.encoding import Section
from falkor_torch.errors import FalkorError, NetworkError, ProtocolError
from falkor_torch.network import Address
from falkor_torch.network.refusals import BusyError, GoneError, is_transient
from falkor_torch.network.remote import Caller, Remote
from falkor_torch.network.retries import Policy, persist, retry
from falkor_torch.network.transfers import Receiving, Sending
from falkor_torch.services import sizes
from falkor_torch.services.funnel.kept_enrolments import KeptEnrolments
from falkor_torch.services.funnel.sums import StoredSum
from falkor_torch.services.logs import log
from falkor_torch.services.vector_bodies import VectorBody
from falkor_torch.storage.blobs import Blob, DamagedError, MemoryBlob
from falkor_torch.wire import WORD_BYTES, Buffer

T = TypeVar("T")

NoteFault: TypeAlias = Callable[[FalkorError], None]


class Servers:
    """A transfer waits for a server that is away. Anything else then raises `NetworkError`."""

    def __init__(
        self, job: Job, addresses: Sequence[Address], caller: Caller, kept: KeptEnrolments
    ) -> None:
        self._kept = kept
        self._job = job
        self._cohorts_sent: dict[Remote, bytes] = {}
        self._remotes = {
            server.id: Remote(caller, f"server {index}", server, address)
            for index, (server, address) in enumerate(zip(job.servers, addresses, strict=True))
        }

    async def enrol(self, enrolment: Enrolment) -> None:
        """Pass a sealed enrolment on to its server, and keep it."""
        if enrolment.server not in self._remotes:
            raise ProtocolError("the enrolment is for a server that is not the job's")
        await self._remotes[enrolment.server].request("POST", "/enrolments", enrolment.to_buffers())
        await asyncio.to_thread(self._kept.add, enrolment)

    async def enrolled(self) -> ClientSet:
        """Return the clients that every server has enrolled."""
        lists = await self._list_clients()
        if await self._enrol_again(lists):
            lists = await self._list_clients()
        return functools.reduce(operator.and_, lists)

    async def open_round(self, number: int, published: int) -> tuple[tuple[bytes, ...], ClientSet]:
        """Return a round's tickets, and the clients that every server promises to count in it.

        `published` is the last round with a result, whose step an optimiser's servers must have.
        """
        path = f"/rounds/{number}?published={published}"
        tickets, lists = await self._open_round(path)
        if await self._enrol_again(lists):
            tickets, lists = await self._open_round(path)
        return tickets, functools.reduce(operator.and_, lists)

    async def shares(
        self, cohort: Cohort, span: Section, blobs: Sequence[Blob], note_fault: NoteFault
    ) -> None:
        """Fill a blob with a range of each server's share. Each may hold the start already."""
        path = f"/share?cohort={cohort.digest.hex()}&start={span.start}&stop={span.stop}"
        size, bear = span.length * WORD_BYTES, _bearing(note_fault)

        async def fetch_from(remote: Remote, blob: Blob) -> None:
            while blob.size < size:
                if self._cohorts_sent.get(remote) != cohort.digest:
                    await retry(lambda: remote.request("PUT", "/cohort", cohort.to_buffers()), bear)
                    self._cohorts_sent[remote] = cohort.digest
                try:
                    await Receiving(remote, path, blob, size).complete(bear)
                    return
                except GoneError:  # it has restarted
                    del self._cohorts_sent[remote]

        await self._with_lost_enrolments(
            lambda: _side_by_side(map(fetch_from, self._remotes.values(), blobs))
        )

    async def outputs(self, cohort: Cohort, total: StoredSum, note_fault: NoteFault) -> list[Share]:
        """Have the servers work on their shares of a sum, and return what each hands out."""
        body = VectorBody(total.sections, total.chunk, total.checksums, cohort.to_bytes())
        bear, limit = _bearing(note_fault), sizes.share(self._job)

        async def release() -> list[Blob]:
            path, remotes = f"/releases/{secrets.token_hex(16)}", self._remotes.values()
            to = f"{path}/total?cohort={cohort.digest.hex()}&size={body.size}"
            await self._ask_all("GET", "/ready")
            await _side_by_side(
                Sending(remote, to, body.size, body.read).complete(bear) for remote in remotes
            )
            try:
                return await _side_by_side(
                    Receiving(remote, path, MemoryBlob, limit).complete(bear) for remote in remotes
                )
            except GoneError as error:  # a party has dropped out, so all must start again
                raise NetworkError(str(error)) from None

        replies = await self._with_lost_enrolments(release)
        return [await asyncio.to_thread(Share.from_bytes, reply.view()) for reply in replies]

    async def _with_lost_enrolments(self, work: Callable[[], Awaitable[T]]) -> T:
        """A refusal may come from a server that has lost its store since the round opened."""
        try:
            return await work()
        except ProtocolError as error:
            if is_transient(error) or not await self._enrol_again(await self._list_clients()):
                raise
        return await work()

    async def _list_clients(self) -> list[ClientSet]:
        replies = await self._ask_all("GET", "/clients", limit=sizes.CLIENTS)
        return [ClientSet(bytes(each)) for each in replies]

    async def _open_round(self, path: str) -> tuple[tuple[bytes, ...], list[ClientSet]]:
        replies = await self._ask_all("PUT", path, limit=sizes.CLIENTS)
        if any(len(each) < TICKET_BYTES for each in replies):
            raise ProtocolError("a server gave no ticket; upgrade its falkor_torch")
        tickets = tuple(bytes(each[:TICKET_BYTES]) for each in replies)
        return tickets, [ClientSet(bytes(each[TICKET_BYTES:])) for each in replies]

    async def _enrol_again(self, lists: Sequence[ClientSet]) -> bool:
        """Give each server the enrolments that it has lost, and tell whether any took one."""
        taken = 0
        for (server, remote), enrolled in zip(self._remotes.items(), lists, strict=True):
            before = taken
            for client in await asyncio.to_thread(self._kept.clients_of, server) - enrolled:
                body = await asyncio.to_thread(self._kept.messages, client, server)
                try:
                    await persist(functools.partial(remote.request, "POST", "/enrolments", body), 0)
                    taken += 1
                except ProtocolError as error:  # such as of a client that has been revoked
                    if is_transient(error):
                        raise
                    await asyncio.to_thread(self._kept.forget, client, server)
            if taken > before:
                log.info("%s lacked %d enrolments, and has them again", remote.name, taken - before)
        return taken > 0

    async def _ask_all(
        self, method: str, path: str, body: Sequence[Buffer] = (), limit: int = 0
    ) -> list[memoryview]:
        """Ask once, but wait for the busy."""
        return await _side_by_side(
            persist(functools.partial(remote.request, method, path, body, limit=limit), patience=0)
            for remote in self._remotes.values()
        )


async def _side_by_side(works: Iterable[Coroutine[object, None, T]]) -> list[T]:
    """The first error cancels the rest."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in works]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def _bearing(note_fault: NoteFault) -> Policy:
    """Wait for as long as it takes for whatever can be mended."""

    def bear(error: FalkorError) -> None:
        if not is_transient(error) or isinstance(error, DamagedError):
            raise error
        if not isinstance(error, BusyError):
            note_fault(error)

    return bear
