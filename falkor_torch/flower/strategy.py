"""The one line that a ServerApp needs."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from typing_extensions import override

from falkor_torch.aggregation.job import MAX_CLIENTS, MAX_PARTIES
from falkor_torch.encoding import Encoding, Layout, StateDict
from falkor_torch.errors import (
    ArgumentError,
    IntegrityError,
    ProtocolError,
    check_type,
    checked_integer,
)
from falkor_torch.flower import inner, messages, metrics
from falkor_torch.flower.aggregator import Aggregator, OpenRound
from falkor_torch.flower.arrays import for_numpy, template_of, to_record
from falkor_torch.flower.grid import ClientsOnly, Streaming
from falkor_torch.flower.helpers import Helpers
from falkor_torch.flower.log import logger

_BYTES_A_PULL = 2**26


class _Pending(NamedTuple):
    """What `configure_*` leaves for `aggregate_*`, to which Flower gives only the replies."""

    round: OpenRound
    grid: Grid
    instruction: Message


class FalkorStrategy(Strategy):
    """Gives a strategy the weighted mean of the clients' updates, and shows it no single one.

    A round that cannot finish is logged as an error, and leaves the model as it was.

    Args:
        strategy: FedAvg, FedProx, FedAvgM, FedAdam, FedYogi, FedAdagrad, or a subclass.
        min_clients: The smallest cohort to unmask, 2 or more. A helper may demand more.
        helpers: How many SuperNodes serve as helpers.
        encoding: How numbers become ring words.
        buffers: Names of floats to average and not optimise, beside BatchNorm's statistics.
        mean_only: Vouches that a strategy's own `aggregate_train` needs nothing but the mean.
        helper_timeout: Seconds to wait for the helpers to connect, and for their shares.

    Attributes:
        failures: Why each round of training that failed did so, by its number.
    """

    def __init__(
        self,
        strategy: Strategy,
        *,
        min_clients: int,
        helpers: int = 1,
        encoding: Encoding = Encoding(),
        buffers: Collection[str] = (),
        mean_only: bool = False,
        helper_timeout: float = 300,
    ) -> None:
        inner.check_strategy(strategy, mean_only)
        check_type("encoding", encoding, Encoding)
        if not (isinstance(helper_timeout, int | float) and helper_timeout > 0):
            raise ArgumentError(f"helper_timeout must be seconds above 0, not {helper_timeout!r}")
        self.strategy = strategy
        self.min_clients = checked_integer("min_clients", min_clients, 2, MAX_CLIENTS)
        self.helpers = checked_integer("helpers", helpers, 1, MAX_PARTIES - 1)
        self._encoding = encoding
        self._buffers = frozenset([buffers] if isinstance(buffers, str) else buffers)
        self._helper_timeout = helper_timeout
        self._weight_key: str = getattr(strategy, "weighted_by_key", "num-examples")
        self._model: ArrayRecord | None = None
        self._pending: _Pending | None = None
        self._warned_of_plain = False
        self._begin_run()

    @override
    def start(self, grid: Grid, *arguments: Any, **options: Any) -> Result:
        """Run `Strategy.start` as a new job, and add each reply to the sum as it arrives."""
        self._begin_run()
        return super().start(Streaming(grid, self._replies_a_pull), *arguments, **options)

    @override
    def summary(self) -> None:
        logger.info("\t├──> Falkor: %d helpers, min_clients %d", self.helpers, self.min_clients)
        self.strategy.summary()

    @override
    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._model, self._pending = arrays, None
        layout = self._layout_of(arrays)
        try:
            self._helpers.find(grid)
        except ProtocolError as error:
            self._fail(server_round, error)
            return []
        clients = ClientsOnly(grid, self._helpers.nodes)
        sent = self.strategy.configure_train(server_round, for_numpy(arrays), config, clients)
        return self._open(self._training, server_round, layout, list(sent), grid)

    @override
    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        pending, self._pending = self._pending, None
        if pending is None:
            return self._model, None
        pending.round.add(replies)
        try:
            mean, figures = self._finish(pending)
        except (ProtocolError, IntegrityError) as error:
            self._fail(server_round, error)
            return self._model, None
        record = to_record(mean)
        key = getattr(self.strategy, "arrayrecord_key", "arrays")
        content = RecordDict({key: for_numpy(record), "metrics": figures})
        reply = Message(content, reply_to=pending.instruction)
        kept = ArrayRecord(dict(record))  # from a strategy that empties what it is given
        stepped, aggregated = self.strategy.aggregate_train(server_round, [reply])
        return stepped and inner.settle(stepped, mean, kept, self._buffers), aggregated

    @override
    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._pending = None
        if len(self._helpers.identities) < self.helpers:  # nor is it known who the clients are
            return []
        clients = ClientsOnly(grid, self._helpers.nodes)
        sent = self.strategy.configure_evaluate(server_round, for_numpy(arrays), config, clients)
        layout = Layout.of({metrics.KEY: metrics.template()})
        return self._open(self._evaluation, server_round, layout, list(sent), grid)

    @override
    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        pending, self._pending = self._pending, None
        if pending is None:
            return None
        plain: list[Message] = []
        masked: list[Message] = []
        for reply in replies:  # an app chooses for itself whether to mask its evaluation
            (masked if messages.has_vector(reply) else plain).append(reply)
        if not self._warned_of_plain and any(reply.has_content() for reply in plain):
            self._warned_of_plain = True
            logger.warning(
                "Falkor: each client's evaluation metrics travel in the clear; to mask them, use "
                "@app.evaluate(mods=[falkor_mod])"
            )
        if masked:
            pending.round.add(masked)
            try:
                content = RecordDict({"metrics": self._finish(pending)[1]})
                plain.append(Message(content, reply_to=pending.instruction))
            except (ProtocolError, IntegrityError) as error:
                logger.error("Falkor: round %d has no evaluation: %s", server_round, error)
                self._helpers.doubt()
        return self.strategy.aggregate_evaluate(server_round, plain)

    def _begin_run(self) -> None:
        self.failures: dict[int, str] = {}
        self._helpers = Helpers(self.helpers, self._helper_timeout)
        self._training = Aggregator(self._helpers, self.min_clients, self._encoding)
        self._evaluation = Aggregator(self._helpers, self.min_clients, Encoding())

    def _layout_of(self, model: ArrayRecord) -> Layout:
        if not model or metrics.KEY in model:
            raise ArgumentError("initial_arrays must hold the model, from which the job is made")
        if unknown := self._buffers - model.keys():
            raise ArgumentError(f"buffers has {min(unknown)!r}, which the model does not")
        return Layout.of({**template_of(model), metrics.KEY: metrics.template()})

    def _open(
        self, aggregator: Aggregator, number: int, layout: Layout, sent: list[Message], grid: Grid
    ) -> list[Message]:
        if sent:
            round_ = aggregator.open(number, layout, sent, self._weight_key)
            self._pending = _Pending(round_, grid, sent[0])
        return sent

    def _finish(self, pending: _Pending) -> tuple[StateDict, MetricRecord]:
        result = pending.round.finish(pending.grid)
        logger.info("Falkor: opened the mean of %d clients", result.clients)
        figures = metrics.unpack(result.mean.pop(metrics.KEY))
        if figures is None:
            logger.warning(
                "Falkor: the clients' metrics differ in names or lengths, so they have no mean"
            )
        return result.mean, MetricRecord({**(figures or {}), self._weight_key: result.weight})

    def _fail(self, number: int, error: Exception) -> None:
        logger.error("Falkor: round %d failed, and the model is unchanged: %s", number, error)
        self.failures[number] = str(error)
        self._helpers.doubt()

    def _replies_a_pull(self) -> int:
        words = self._pending.round.job.words if self._pending else 1
        return max(1, _BYTES_A_PULL // (words * torch.int64.itemsize))
