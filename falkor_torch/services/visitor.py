"""What a client and a coordinator share: they call the root, and bear with its absence."""

import asyncio
import functools
import hashlib
import math
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias, TypeVar

from falkor_torch.aggregation import Job, Result
from falkor_torch.crypto import Identity
from falkor_torch.errors import ArgumentError, NetworkError, ProtocolError, StoreError, check_type
from falkor_torch.network import Address
from falkor_torch.network.blocking import block_on
from falkor_torch.network.remote import Caller, Remote, persist
from falkor_torch.services import sizes
from falkor_torch.services.tensors import Published
from falkor_torch.storage import files
from falkor_torch.wire import DIGEST_BYTES, Buffer

T = TypeVar("T")

File: TypeAlias = str | os.PathLike[str]


class Visitor:
    """A party that runs no service."""

    def __init__(
        self, job: Job | File, identity: Identity | File, root: str, *, patience: float = 600
    ) -> None:
        self.job = files.load(Job, job) if isinstance(job, str | os.PathLike) else job
        self.identity = (
            files.load(Identity, identity) if isinstance(identity, str | os.PathLike) else identity
        )
        check_type("job", self.job, Job)
        check_type("identity", self.identity, Identity)
        if self.job.coordinator is None:
            raise ArgumentError("the job names no coordinator; make it with falkor job new")
        self._root_key = self.job.coordinator
        self._root_address = Address.parse(root)
        self._patience = checked_seconds("patience", patience)

    def _block(self, work: Callable[[Caller], Awaitable[T]], timeout: float | None = None) -> T:
        """Connections last for one call, so nothing is left open while the user trains."""
        seconds = None if timeout is None else checked_seconds("timeout", timeout)

        async def run() -> T:
            async with Caller(self.identity, self.job.digest) as caller, asyncio.timeout(seconds):
                return await work(caller)

        try:
            return block_on(run())
        except TimeoutError:
            raise NetworkError(
                f"still waiting on the root at {self._root_address} after {seconds:g} s"
            ) from None

    def _root(self, caller: Caller) -> Remote:
        return Remote(caller, "the root", self._root_key, self._root_address)

    async def _ask_root(
        self, caller: Caller, method: str, path: str, body: Sequence[Buffer] = (), limit: int = 0
    ) -> memoryview:
        ask = functools.partial(self._root(caller).request, method, path, body, limit=limit)
        return await persist(ask, self._patience)

    async def _fetch_result(self, caller: Caller, number: int) -> Result:
        path, limit = f"/rounds/{number}/result", sizes.model(self.job)
        reply = await self._ask_root(caller, "GET", path, limit=limit)
        digest, data = reply[:DIGEST_BYTES], reply[DIGEST_BYTES:]
        if hashlib.sha256(data).digest() != digest:  # since the root last checked it
            raise StoreError(f"the root's result of round {number} is damaged; open another round")
        published = Published.from_bytes(data)
        if published.number != number:
            raise ProtocolError(
                f"the root sent the result of round {published.number}, not {number}"
            )
        return published.result

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.identity.id.hex()}, root {self._root_address})"


def checked_seconds(name: str, value: float) -> float:
    """Return a duration, which may be 0 or infinite."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= math.inf:
        raise ArgumentError(f"{name} must be a number of seconds, not {value!r}")
    return value
