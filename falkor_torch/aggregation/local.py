"""Every role in one process, for experiments."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from falkor_torch import ops
from falkor_torch.aggregation.client import Client
from falkor_torch.aggregation.funnel import Funnel
from falkor_torch.aggregation.job import MAX_CLIENTS, MAX_PARTIES, Job
from falkor_torch.aggregation.result import Result, reconstruct
from falkor_torch.aggregation.server import Server
from falkor_torch.crypto import Identity
from falkor_torch.encoding import Encoding, Layout, StateDict
from falkor_torch.errors import ArgumentError, EncodingError, check_type, checked_integer


class LocalFederation:
    """Runs real rounds among clients, a funnel and servers that all live in this process.

    One process then holds every key, so this hides nothing from its owner. A copy, a pickle or a
    forked process carries the settings, and starts a job of its own.

    Args:
        template: A `state_dict` with the names, shapes and dtypes of every update.
        clients: How many there are. Each enrols when it first takes part.
        min_clients: The fewest that a round may have, 2 or more.
        servers: How many there are, 2 or more.
        encoding: How numbers become ring words.
        device: Where to sum and unmask. By default the template's GPU, if it is on one.
    """

    def __init__(
        self,
        template: StateDict,
        clients: int,
        *,
        min_clients: int,
        servers: int = 3,
        encoding: Encoding = Encoding(),
        device: ops.Device | None = None,
    ) -> None:
        clients = checked_integer("clients", clients, 2, MAX_CLIENTS)
        self._server_count = checked_integer("servers", servers, 2, MAX_PARTIES)
        self._new_job = functools.partial(
            Job,
            Layout.of(template),
            min_clients=checked_integer("min_clients", min_clients, 2, clients),
            max_clients=clients,
            encoding=encoding,
        )
        if device is None:
            device = next((tensor.device for tensor in template.values() if tensor.is_cuda), "cpu")
        self.device = ops.checked_device(device)
        self._start_job()

    def aggregate(
        self,
        updates: Iterable[tuple[int, StateDict, int]],
        *,
        on_error: Callable[[int, EncodingError], None] | None = None,
    ) -> Result:
        """Run one round. Clients that are not in `updates` have dropped out.

        Args:
            updates: A client's index, its update and its weight, for each that takes part. Each
                is masked before the next is asked for, so a generator may reuse one model.
            on_error: Told of a client whose update is refused, such as for a NaN. That client then
                drops out and the round goes on. By default the error is raised.
        """
        check_type("updates", updates, Iterable)
        if self._servers[0].identity.lasting:  # after a fork
            self._start_job()
        round_ = self.job.round(next(self._round_numbers))
        funnel = Funnel(round_, device=self.device)
        taken = set()
        for item in updates:
            if not isinstance(item, tuple | list) or len(item) != 3:
                raise ArgumentError("each update must be a tuple (index, state_dict, weight)")
            index = checked_integer("a client's index", item[0], 0, self.job.max_clients - 1)
            if index in taken:
                raise ArgumentError(f"client {index} appears twice; give one update for each")
            taken.add(index)
            try:
                funnel.add(self._enrolled(index).mask(round_, item[1], item[2]))
            except EncodingError as error:
                if on_error is None:
                    raise EncodingError(f"client {index}: {error}") from None
                on_error(index, error)
        total = funnel.close()
        return reconstruct(self.job, total, [each.share(total.cohort) for each in self._servers])

    def _start_job(self) -> None:
        identities = [Identity.generate() for _ in range(self._server_count)]
        self.job = self._new_job([identity.public for identity in identities])
        self._servers = [Server(self.job, each, device=self.device) for each in identities]
        self._clients: dict[int, Client] = {}
        self._round_numbers = itertools.count()

    def __getstate__(self) -> tuple[object, ...]:
        return self._server_count, self._new_job, self.device

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._server_count, self._new_job, self.device = state
        self._start_job()

    def _enrolled(self, index: int) -> Client:
        if index not in self._clients:
            client = Client(self.job)
            for server, enrolment in zip(self._servers, client.enrolments(), strict=True):
                server.enrol(enrolment)
            self._clients[index] = client
        return self._clients[index]

    def __repr__(self) -> str:
        return f"LocalFederation({self.job})"
