"""The job's servers, as the root sees them."""

import asyncio
import functools
import operator
import secrets
from collections.abc import Sequence

from falkor_torch.aggregation import Enrolment, Job, MaskedSum, Share
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.errors import ProtocolError
from falkor_torch.network import Address
from falkor_torch.network.remote import Caller, Remote, persist
from falkor_torch.services import sizes
from falkor_torch.wire import Buffer


class Servers:
    """Each method asks once, and raises `NetworkError` if a server is away."""

    def __init__(self, job: Job, addresses: Sequence[Address], caller: Caller) -> None:
        self._job = job
        self._remotes = {
            server.id: Remote(caller, f"server {index}", server, address)
            for index, (server, address) in enumerate(zip(job.servers, addresses, strict=True))
        }

    async def enrol(self, enrolment: Enrolment) -> None:
        """Pass a sealed enrolment on to its server."""
        if enrolment.server not in self._remotes:
            raise ProtocolError("the enrolment is for a server that is not the job's")
        await self._remotes[enrolment.server].request("POST", "/enrolments", enrolment.to_buffers())

    async def enrolled(self) -> ClientSet:
        """Return the clients that every server has enrolled."""
        return await self._common_clients("GET", "/clients")

    async def open_round(self, number: int) -> ClientSet:
        """Return the clients that every server promises to count in a round."""
        return await self._common_clients("PUT", f"/rounds/{number}")

    async def shares(self, total: MaskedSum) -> list[Share]:
        """Return every server's share, however long they work on it."""
        if self._job.works_on_shares:
            path = f"/releases/{secrets.token_hex(16)}"
            await self._ask_all("GET", "/ready")
            await self._ask_all("PUT", path, total.to_buffers())
            replies = await self._ask_all("GET", path, limit=sizes.share(self._job))
        else:
            body = total.cohort.to_buffers()
            replies = await self._ask_all("POST", "/shares", body, sizes.share(self._job))
        return [await asyncio.to_thread(Share.from_bytes, reply) for reply in replies]

    async def _common_clients(self, method: str, path: str) -> ClientSet:
        lists = await self._ask_all(method, path, limit=sizes.CLIENTS)
        return functools.reduce(operator.and_, (ClientSet(bytes(each)) for each in lists))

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
