"""The job's servers, as the root sees them."""

import asyncio
import functools
import operator
import secrets
from collections.abc import Sequence

from falkor_torch.aggregation import Enrolment, Job, MaskedSum, Share
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.aggregation.ticket import TICKET_BYTES
from falkor_torch.errors import ProtocolError
from falkor_torch.network import Address
from falkor_torch.network.refusals import may_pass
from falkor_torch.network.remote import Caller, Remote, persist
from falkor_torch.services import sizes
from falkor_torch.services.kept_enrolments import KeptEnrolments
from falkor_torch.services.logs import log
from falkor_torch.wire import Buffer


class Servers:
    """Each method asks once, and raises `NetworkError` if a server is away."""

    def __init__(
        self, job: Job, addresses: Sequence[Address], caller: Caller, kept: KeptEnrolments
    ) -> None:
        self._kept = kept
        self._job = job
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

    async def shares(self, total: MaskedSum) -> list[Share]:
        """Return every server's share, however long they work on it."""
        try:
            return await self._shares(total)
        except ProtocolError as error:
            if may_pass(error) or not await self._enrol_again(await self._list_clients()):
                raise
        return await self._shares(total)

    async def _shares(self, total: MaskedSum) -> list[Share]:
        if self._job.works_on_shares:
            path = f"/releases/{secrets.token_hex(16)}"
            await self._ask_all("GET", "/ready")
            await self._ask_all("PUT", path, total.to_buffers())
            replies = await self._ask_all("GET", path, limit=sizes.share(self._job))
        else:
            body = total.cohort.to_buffers()
            replies = await self._ask_all("POST", "/shares", body, sizes.share(self._job))
        return [await asyncio.to_thread(Share.from_bytes, reply) for reply in replies]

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
                    if may_pass(error):
                        raise
                    await asyncio.to_thread(self._kept.forget, client, server)
            if taken > before:
                log.info("%s lacked %d enrolments, and has them again", remote.name, taken - before)
        return taken > 0

    async def _ask_all(
        self, method: str, path: str, body: Sequence[Buffer] = (), limit: int = 0
    ) -> list[memoryview]:
        """Ask side by side, and wait for the busy. The first error cancels the rest."""
        asks = (
            functools.partial(remote.request, method, path, body, limit=limit)
            for remote in self._remotes.values()
        )
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(persist(ask, patience=0)) for ask in asks]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]
