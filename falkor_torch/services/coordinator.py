"""Drives rounds from Python."""

import asyncio
import secrets
from collections.abc import Collection

import torch.distributed as dist

from falkor_torch.aggregation import Job, Result
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.aggregation.round_id import MAX_NUMBER
from falkor_torch.crypto import Identity
from falkor_torch.encoding import Model
from falkor_torch.errors import ArgumentError, checked_integer
from falkor_torch.network.refusals import GoneError
from falkor_torch.network.remote import Caller
from falkor_torch.network.retries import FaultLog
from falkor_torch.network.transfers import Progress, Sending
from falkor_torch.services import sizes
from falkor_torch.services.messages import Status
from falkor_torch.services.root_connection import File, RootConnection, checked_seconds
from falkor_torch.services.tensor_files import FileBytes, digest_of

_MAX_DEADLINE_SECONDS = 10**9
_POLL_SECONDS = 0.25


class Coordinator(RootConnection):
    """Tells the root what to do. It stores nothing, and may stop and start again at any time.

    Args:
        job: The job, or its file.
        identity: The identity of the job's coordinator, or its file. The root has the same.
        root: The root's `host:port`.
        patience: For how many seconds to retry a service that cannot be reached.
        group: The ranks that are this coordinator together, and all make the same calls. By
            default, those of the first sharded model that it is given.
    """

    def __init__(
        self,
        job: Job | File,
        identity: Identity | File,
        root: str,
        *,
        patience: float = 600,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(job, identity, root, patience=patience, group=group)
        if self.identity.public != self.job.coordinator:
            raise ArgumentError(f"{self.identity} is not the job's coordinator; use the root's")

    def run_round(
        self,
        model: Model,
        *,
        deadline: float,
        count: int | None = None,
        clients: Collection[bytes] | None = None,
    ) -> Result:
        """Open a round as `open_round` does, and wait for its result."""
        return self.result(self.open_round(model, deadline=deadline, count=count, clients=clients))

    def open_round(
        self,
        model: Model,
        *,
        deadline: float,
        count: int | None = None,
        clients: Collection[bytes] | None = None,
        number: int | None = None,
    ) -> int:
        """Open a new round and return its number.

        Args:
            model: What the clients start from: a `state_dict`, or the path of a safetensors file or
                a folder of them. The round is bound to it.
            deadline: After how many seconds the round closes.
            count: With how many clients it closes sooner. By default, all that may take part.
            clients: The ids of those that may. By default, all that every server has enrolled.
            number: By default, the next.

        Raises:
            ProtocolError: A round is running. Wait for its `result()`, or call `cancel_round()`.
            StoreError: The job is too large for the disk of the root or of a server.
        """
        job = self.job
        milliseconds = round(
            1000 * min(checked_seconds("deadline", deadline), _MAX_DEADLINE_SECONDS)
        )
        if count is not None:
            count = checked_integer("count", count, job.min_clients, job.max_clients)
        if number is not None:
            number = checked_integer("number", number, 0, MAX_NUMBER)
        chosen = b""
        if clients is not None:
            chosen = ClientSet.of(clients).packed
            checked_integer("the number of clients", len(clients), job.min_clients, MAX_NUMBER)
        terms = f"count={count or 0}&milliseconds={milliseconds}"
        return self._ranks.run_on(
            model, "open a round", lambda seen: self._open_round(seen, terms, chosen, number)
        )

    def result(self, number: int | None = None, *, timeout: float | None = None) -> Result:
        """Wait for a round, by default the latest. It waits for a server that is away.

        Raises:
            ProtocolError: The round failed, as with too few clients.
            NetworkError: The timeout has passed.
            StoreError: The result is damaged on the root's disk.
        """
        chosen = (
            self._latest() if number is None else checked_integer("number", number, 0, MAX_NUMBER)
        )
        return self._result(chosen, timeout)

    def close_round(self) -> None:
        """Take no more uploads to the latest round."""
        self._command(f"/rounds/{self._latest()}/close")

    def cancel_round(self) -> None:
        """End the latest round with no result, if it is running."""
        self._command(f"/rounds/{self._latest()}/cancel")

    def finish(self) -> None:
        """End the clients' loops. A new round may still be opened."""
        self._command("/finish")

    def status(self) -> Status:
        """Return how the latest round stands, and which funnels are alive."""
        return Status.from_bytes(
            self._ranks.fetch("get the status", lambda: self._block(self._status).to_bytes())
        )

    def enrolled(self) -> ClientSet:
        """Return the ids of the clients that every server has enrolled."""
        packed = self._ranks.fetch("list the clients", lambda: self._block(self._enrolled).packed)
        return ClientSet(bytes(packed))

    def wait_for(self, *, clients: int = 0, funnels: int = 0, timeout: float | None = None) -> None:
        """Return once so many clients are enrolled, and so many funnels are below the root."""
        clients = checked_integer("clients", clients, 0, MAX_NUMBER)
        funnels = checked_integer("funnels", funnels, 0, len(self.job.funnels))

        async def wait(caller: Caller) -> None:
            while len((await self._status(caller)).funnels) < funnels:
                await asyncio.sleep(_POLL_SECONDS)
            while (found := len(await self._enrolled(caller))) < clients:
                await asyncio.sleep(_POLL_SECONDS + found / 10**4)  # a long list costs more

        self._block_together("wait for clients", wait, timeout)

    def _open_round(self, model: Model, terms: str, chosen: bytes, number: int | None) -> int:
        file = FileBytes.of_model(model)
        digest = digest_of(file).hex()
        query = f"{terms}&model={digest}&token={secrets.token_hex(16)}"

        async def open_(caller: Caller) -> int:
            new = (await self._status(caller)).number + 1 if number is None else number
            what = f"falkor_torch: the model of round {new}"
            path, size = f"/models/{digest}?size={file.size}", file.size
            upload = Sending(self._root(caller), path, size, file.piece_at, Progress(what))

            async def send_and_open() -> None:
                await self._complete(upload, FaultLog(f"{what} has not been sent: "))
                await self._ask_root(caller, "PUT", f"/rounds/{new}?{query}", [chosen])

            try:
                await send_and_open()
            except GoneError:  # the root has lost the model meanwhile
                await send_and_open()
            return new

        return self._block(open_)

    def _latest(self) -> int:
        if (number := self.status().number) < 0:
            raise ArgumentError("no round has been opened; call open_round first")
        return number

    def _command(self, path: str) -> None:
        self._block_together(f"post {path}", lambda caller: self._ask_root(caller, "POST", path))

    async def _status(self, caller: Caller) -> Status:
        return Status.from_bytes(await self._ask_root(caller, "GET", "/status", limit=sizes.TREE))

    async def _enrolled(self, caller: Caller) -> ClientSet:
        return ClientSet(
            bytes(await self._ask_root(caller, "GET", "/clients", limit=sizes.CLIENTS))
        )
