"""Every role in one process, for experiments."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

from typing_extensions import override

from falkor_torch import ops
from falkor_torch.aggregation.client import Client
from falkor_torch.aggregation.funnel import Funnel
from falkor_torch.aggregation.job import MAX_CLIENTS, MAX_PARTIES, Job
from falkor_torch.aggregation.output import OutputTerms, Updates
from falkor_torch.aggregation.privacy import Privacy
from falkor_torch.aggregation.result import Result
from falkor_torch.aggregation.round import Round
from falkor_torch.aggregation.server import Server
from falkor_torch.aggregation.steps import moved
from falkor_torch.crypto import Identity
from falkor_torch.encoding import Encoding, Layout, Model, tensors_of
from falkor_torch.encoding.encoder import Encoder
from falkor_torch.errors import ArgumentError, EncodingError, check_type, checked_integer


class _LocalClient(Client):
    def add_to(
        self, funnel: Funnel, update: Model, weight: int, *, check_first: bool = False
    ) -> None:
        """Mask an update straight into a sum. To go on after a refusal, `check_first`."""

        def add(nonce: bytes, encoder: Encoder | None) -> None:
            if encoder is not None:
                sections = self.job.sections
                for section in sections[1:] if check_first else ():
                    encoder.check(section)
                funnel.add_chunks(self.id, nonce, encoder.chunks(sections))

        self._upload(funnel.round, update, weight, add)

    @override
    def _spend(self, round_: Round) -> None:
        """The federation counts the rounds, as it knows which of them were opened."""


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
        privacy: Clipping and noise, for differential privacy.
        release: What the servers compute on their shares. By default, they open the mean.
        updates: Whether clients hand in "models" or "changes", as for a `Job`.
        device: Where to sum and unmask. By default the template's GPU, if it is on one.
    """

    def __init__(
        self,
        template: Model,
        clients: int,
        *,
        min_clients: int,
        servers: int = 3,
        encoding: Encoding = Encoding(),
        privacy: Privacy | None = None,
        release: OutputTerms | None = None,
        updates: Updates | None = None,
        device: ops.Device | None = None,
    ) -> None:
        template = tensors_of(template)
        clients = checked_integer("clients", clients, 2, MAX_CLIENTS)
        self._server_count = checked_integer("servers", servers, 2, MAX_PARTIES)
        self._new_job = functools.partial(
            Job,
            Layout.of(template),
            min_clients=checked_integer("min_clients", min_clients, 2, clients),
            max_clients=clients,
            encoding=encoding,
            privacy=privacy,
            release=release,
            updates=updates,
        )
        if device is None:
            device = next((tensor.device for tensor in template.values() if tensor.is_cuda), "cpu")
        self.device = ops.checked_device(device)
        self._rounds_opened = 0
        self._start_job()

    def aggregate(
        self,
        updates: Iterable[tuple[int, Model, int]],
        *,
        model: Model | None = None,
        on_error: Callable[[int, EncodingError], None] | None = None,
    ) -> Result:
        """Run one round. Clients that are not in `updates` have dropped out.

        Args:
            updates: A client's index, its update and its weight, for each that takes part. Each
                is masked before the next is asked for, so a generator may reuse one model.
            model: What the clients start from. It is copied before the first update is asked for.
            on_error: Told of a client whose update is refused, such as for a NaN. That client then
                drops out, or with `privacy` sends zeros. By default the error is raised.
        """
        check_type("updates", updates, Iterable)
        if self._servers[0].identity.lasting:  # after a fork
            self._refuse_to_lose_state()
            self._start_job()
        if self.job.privacy is not None:
            self.job.privacy.check_budget(self._rounds_opened)
        round_ = self.job.round(next(self._round_numbers), model=model)
        round_.checked_starts()  # before anyone trains
        funnel = Funnel(round_, device=self.device)
        taken = set()
        for item in updates:
            if not isinstance(item, tuple | list) or len(item) != 3:
                raise ArgumentError("each update must be a tuple (index, state_dict, weight)")
            index = checked_integer("a client's index", item[0], 0, self.job.max_clients - 1)
            if index in taken:
                raise ArgumentError(f"client {index} appears twice; give one update for each")
            taken.add(index)
            client = self._enrolled(index)
            try:
                client.add_to(funnel, item[1], item[2], check_first=on_error is not None)
            except EncodingError as error:
                if on_error is None:
                    raise EncodingError(f"client {index}: {error}") from None
                on_error(index, error)
                client.add_to(funnel, {}, weight=0)
        finish = self.job.output.ask(self._servers, funnel.close())
        self._rounds_opened += 1  # even to learn that there is no result spends privacy
        return moved(finish(), self.device)

    def epsilon(self, delta: float) -> float:
        """Return the ε that the rounds so far have spent: without `privacy`, ∞."""
        privacy = self.job.privacy
        return privacy.epsilon(self._rounds_opened, delta) if privacy else math.inf

    def _refuse_to_lose_state(self) -> None:
        if self._rounds_opened and self.job.output.has_state:
            raise ArgumentError(
                "this federation's servers hold the optimiser's state, which a copy or a forked "
                "process would lose; for checkpoints, open the mean and use mpc.PlainOptimizer"
            )

    def _start_job(self) -> None:
        identities = [Identity.generate() for _ in range(self._server_count)]
        self.job = self._new_job([identity.public for identity in identities])
        self._servers = [Server(self.job, each, device=self.device) for each in identities]
        self._clients: dict[int, _LocalClient] = {}
        self._round_numbers = itertools.count()

    def __getstate__(self) -> tuple[object, ...]:
        self._refuse_to_lose_state()
        return self._server_count, self._new_job, self.device, self._rounds_opened

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._server_count, self._new_job, self.device, self._rounds_opened = state
        self._new_job.keywords.setdefault("updates", "changes")  # as a pickle with none meant
        self._start_job()

    def _enrolled(self, index: int) -> _LocalClient:
        if index not in self._clients:
            client = _LocalClient(self.job)
            for server, enrolment in zip(self._servers, client.enrolments(), strict=True):
                server.enrol(enrolment)
            self._clients[index] = client
        return self._clients[index]

    def __repr__(self) -> str:
        return f"LocalFederation({self.job})"
