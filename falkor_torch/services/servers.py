"""The job's servers, as the root sees them."""

import asyncio
import functools
import operator
from collections.abc import Coroutine, Iterable, Sequence
from typing import TypeVar

from falkor_torch.aggregation import Enrolment, Job, MaskedSum, Share
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.errors import ProtocolError
from falkor_torch.network import Address
from falkor_torch.network.remote import Caller, Remote, persist
from falkor_torch.services import sizes

T = TypeVar("T")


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
        body, limit = total.cohort.to_buffers(), sizes.share(self._job)

        async def share(server: Remote) -> Share:
            ask = functools.partial(server.request, "POST", "/shares", body, limit=limit)
            return await asyncio.to_thread(Share.from_bytes, await persist(ask, 0))

        return await _all(map(share, self._remotes.values()))

    async def _common_clients(self, method: str, path: str) -> ClientSet:
        lists = await _all(
            r.request(method, path, limit=sizes.CLIENTS) for r in self._remotes.values()
        )
        return functools.reduce(operator.and_, (ClientSet(bytes(each)) for each in lists))


async def _all(coroutines: Iterable[Coroutine[object, None, T]]) -> list[T]:
    """Run side by side. The first error cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
