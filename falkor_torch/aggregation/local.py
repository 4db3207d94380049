"""Every role in one process, for experiments."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from typing_extensions import override

from falkor_torch import ops
from falkor_torch.aggregation.client import Client
from falkor_torch.aggregation.first_rank import on_first_rank
from falkor_torch.aggregation.funnel import Funnel
from falkor_torch.aggregation.job import MAX_CLIENTS, MAX_PARTIES, Job
from falkor_torch.aggregation.output import OutputTerms, Updates
from falkor_torch.aggregation.privacy import Privacy
from falkor_torch.aggregation.result import MeanResult, Result, StepResult
from falkor_torch.aggregation.round import Round
from falkor_torch.aggregation.server import Server
from falkor_torch.aggregation.shared_steps import moved
from falkor_torch.crypto import Identity
from falkor_torch.encoding import CompactEncoding, Encoding, Layout, Model, tensors_of
from falkor_torch.encoding.encoder import Encoder
from falkor_torch.errors import ArgumentError, EncodingError, check_type, checked_integer
from falkor_torch.tensors.dtensors import Placing, dtensors_in, is_dtensor
from falkor_torch.tensors.ranks import Ranks
from falkor_torch.tensors.sharded import ranks_on, scatter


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

    If the template has DTensors, all their ranks make the same calls. The first runs the rounds,
    and the result is sharded as the template is.

    Args:
        template: A `state_dict` with the names, shapes and dtypes of every update.
        clients: How many there are. Each enrols when it first takes part.
        min_clients: The fewest that a round may have, 2 or more.
        servers: How many there are, 2 or more.
        encoding: How numbers become ring words.
        privacy: Clipping and noise, for differential privacy.
        release: What the servers compute on their shares. By default, they open the mean.
        updates: Whether clients hand in "models" or "changes", as for a `Job`.
        device: Where to sum and unmask. By default the template's GPU, if it is on one and
            is not sharded.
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
        self._placings = {name: Placing.of(t) for name, t in template.items() if is_dtensor(t)}
        if device is None:
            on_gpus = (tensor.device for tensor in template.values() if tensor.is_cuda)
            device = "cpu" if self._placings else next(on_gpus, "cpu")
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
        ranks = ranks_on(each.mesh for each in self._placings.values()) if self._placings else None
        funnel = on_first_rank(ranks, "open a round", self._open_round, model)
        taken = set()
        for item in updates:
            if not isinstance(item, tuple | list) or len(item) != 3:
                raise ArgumentError("each update must be a tuple (index, state_dict, weight)")
            index = checked_integer("a client's index", item[0], 0, self.job.max_clients - 1)
            if index in taken:
                raise ArgumentError(f"client {index} appears twice; give one update for each")
            taken.add(index)
            if ranks is None:
                self._refuse_to_diverge(item[1])
            add = functools.partial(self._add, funnel, index, item[2], on_error is not None)
            try:
                on_first_rank(ranks, f"add client {index}", add, item[1])
            except EncodingError as error:
                if on_error is None:
                    raise EncodingError(f"client {index}: {error}") from None
                on_error(index, error)
                add_nothing = functools.partial(self._add, funnel, index, 0, False)
                on_first_rank(ranks, f"drop client {index}", add_nothing, {})
        finish = on_first_rank(ranks, "close the round", self._ask_servers, funnel)
        self._rounds_opened += 1  # even to learn that there is no result spends privacy
        result = on_first_rank(ranks, "open the result", lambda _: finish and finish(), None)
        if ranks is not None:
            return self._scattered(ranks, result)
        assert result is not None
        return moved(result, self.device)

    def epsilon(self, delta: float) -> float:
        """Return the ε that the rounds so far have spent: without `privacy`, ∞."""
        privacy = self.job.privacy
        return privacy.epsilon(self._rounds_opened, delta) if privacy else math.inf

    def _open_round(self, model: Model | None) -> Funnel:
        round_ = self.job.round(next(self._round_numbers), model=model)
        round_.checked_starts()  # before anyone trains
        return Funnel(round_, device=self.device)

    def _add(
        self, funnel: Funnel | None, index: int, weight: int, check_first: bool, update: Model
    ) -> None:
        assert funnel is not None  # on the first rank
        self._enrolled(index).add_to(funnel, update, weight, check_first=check_first)

    def _ask_servers(self, funnel: Funnel | None) -> Callable[[], Result]:
        assert funnel is not None
        return self.job.output.ask(self._servers, funnel.close())

    def _scattered(self, ranks: Ranks, result: Result | None) -> Result:
        """Give each rank its part of the first rank's result, which goes entry by entry."""
        weight = result.weight if isinstance(result, MeanResult) else None
        clients, weight, names = ranks.from_first(
            result and [result.clients, weight, list(result.tensors)]
        )
        tensors = result.tensors if result else self.job.layout.empty("meta")
        for name in set(tensors).difference(names):  # a step may have only some of the entries
            del tensors[name]
        for name in names:
            placing = self._placings.get(name)
            own = scatter(ranks, tensors[name], placing)
            tensors[name] = own if placing else own.to(self.device)
        return (
            StepResult(tensors, clients) if weight is None else MeanResult(tensors, clients, weight)
        )

    def _refuse_to_diverge(self, update: object) -> None:
        """Each rank would run a round of its own, with its own noise or rounding."""
        is_random = self.job.privacy or isinstance(self.job.encoding, CompactEncoding)
        if is_random and isinstance(update, Mapping) and dtensors_in(update.values()):
            raise ArgumentError(
                "an update is sharded and the template is not, so the ranks' results would differ; "
                "make the federation from the sharded model's state_dict"
            )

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
        return self._server_count, self._new_job, self.device, self._rounds_opened, self._placings

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._server_count, self._new_job, self.device, self._rounds_opened = state[:4]
        self._placings = state[4] if len(state) > 4 else {}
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
