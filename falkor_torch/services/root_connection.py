"""What a client and a coordinator share: they call the root, and bear with its absence."""

import asyncio
import functools
import math
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias, TypeVar

import torch.distributed as dist

from falkor_torch.aggregation import Job, Result
from falkor_torch.crypto import Identity
from falkor_torch.errors import (
    ArgumentError,
    FalkorError,
    NetworkError,
    ProtocolError,
    StoreError,
    check_type,
)
from falkor_torch.network import Address
from falkor_torch.network.blocking import block_on
from falkor_torch.network.refusals import BusyError
from falkor_torch.network.remote import Caller, Remote
from falkor_torch.network.retries import FaultLog, Patience, persist
from falkor_torch.network.transfers import Progress, Receiving, Transfer
from falkor_torch.services import sizes
from falkor_torch.services.party_ranks import PartyRanks
from falkor_torch.services.tensor_files import ResultHead, TensorFile, digest_of
from falkor_torch.storage import files
from falkor_torch.storage.blobs import scratch
from falkor_torch.wire import DIGEST_BYTES, Buffer, Message

T = TypeVar("T")
M = TypeVar("M", bound=Message)

File: TypeAlias = str | os.PathLike[str]


class RootConnection:
    """A party that runs no service."""

    def __init__(
        self,
        job: Job | File,
        identity: Identity | File,
        root: str,
        *,
        patience: float = 600,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.job, self.identity = loaded(Job, job), loaded(Identity, identity)
        check_type("job", self.job, Job)
        check_type("identity", self.identity, Identity)
        if self.job.coordinator is None:
            raise ArgumentError("the job names no coordinator; make it with falkor job new")
        self._root_key = self.job.coordinator
        self._root_address = Address.parse(root)
        self._patience = checked_seconds("patience", patience)
        party = f"{self.identity.id.hex()} in the job {self.job.digest.hex()[:16]}"
        self._ranks = PartyRanks(party, group)

    def _block_together(
        self, call: str, work: Callable[[Caller], Awaitable[T]], timeout: float | None = None
    ) -> T | None:
        """Block on the party's first rank, for which the others wait, and then return None."""
        return self._ranks.run(call, lambda: self._block(work, timeout))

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

    async def _complete(self, transfer: Transfer[T], faults: FaultLog) -> T:
        """See a transfer with the root through, unless that falls silent past the patience."""
        patience = Patience(self._patience, transfer.arrived)

        def bear(error: FalkorError) -> None:
            patience(error)
            if not isinstance(error, BusyError):
                faults.note(error)

        return await transfer.complete(bear)

    async def _fetch_result(self, caller: Caller, number: int) -> TensorFile[ResultHead]:
        what, path = f"falkor_torch: the result of round {number}", f"/rounds/{number}/result"
        download = Receiving(
            self._root(caller), path, scratch, sizes.model(self.job), Progress(what)
        )
        blob = await self._complete(download, FaultLog(f"{what} has not come: "))
        size = max(blob.size - DIGEST_BYTES, 0)
        digest = blob.read(size, blob.size - size)
        blob.truncate(size)
        if digest_of(blob) != digest:  # since the root last checked it
            raise StoreError(f"the root's result of round {number} is damaged; open another round")
        file = TensorFile.open(ResultHead, blob)
        if file.head.number != number:
            raise ProtocolError(
                f"the root sent the result of round {file.head.number}, not {number}"
            )
        return file

    def _result(self, number: int, timeout: float | None) -> Result:
        fetch = functools.partial(self._fetch_result, number=number)
        fetched = self._block_together(f"get the result of round {number}", fetch, timeout)
        file = self._ranks.copy(ResultHead, fetched)
        return file.head.result(file.state_dict())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.identity.id.hex()}, root {self._root_address})"


def loaded(kind: type[M], given: M | File) -> M:
    """Return a message as it is, or from its file."""
    return files.load(kind, given) if isinstance(given, str | os.PathLike) else given


def checked_seconds(name: str, value: float) -> float:
    """Return a duration, which may be 0 or infinite."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= math.inf:
        raise ArgumentError(f"{name} must be a number of seconds, not {value!r}")
    return value
