"""The one line that a ServerApp needs."""

import warnings
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from typing_extensions import override

from falkor_torch.aggregation import Privacy
from falkor_torch.aggregation.job import MAX_CLIENTS, MAX_PARTIES
from falkor_torch.aggregation.output import Updates
from falkor_torch.encoding import Encoding, StateDict
from falkor_torch.errors import (
    ArgumentError,
    IntegrityError,
    ProtocolError,
    checked_integer,
)
from falkor_torch.flower import inner, metrics
from falkor_torch.flower.aggregator import Aggregator, OpenRound
from falkor_torch.flower.arrays import for_numpy, narrowed, template_of, to_record
from falkor_torch.flower.grid import ClientsOnly, Streaming
from falkor_torch.flower.helpers import Helpers
from falkor_torch.flower.job_terms import JobTerms
from falkor_torch.flower.log import logger

_BYTES_A_PULL = 2**26


class _Pending(NamedTuple):
    """What `configure_*` leaves for `aggregate_*`, to which Flower gives only the replies."""

    round: OpenRound
    grid: Grid
    instruction: Message
    template: StateDict


class FalkorStrategy(Strategy):
    """Gives a strategy the weighted mean of the clients' updates, and shows it no single one.

    A round that cannot finish is logged as an error, and leaves the model as it was. If no round
    of a run finishes, `start` raises.

    Args:
        strategy: FedAvg, FedProx, FedAvgM, FedAdam, FedYogi, FedAdagrad, or a subclass.
        min_clients: The smallest cohort to unmask, 2 or more. A helper may demand more.
        helpers: How many SuperNodes serve as helpers.
        encoding: How numbers become ring words. Each client's `node_config` must name the same.
        privacy: Clipping and noise, with a budget of `rounds`. There are then no metrics and no
            evaluation on clients, and each client must have a `falkor-epsilon`.
        updates: "models" if clients reply with trained models, from which the round's model is
            taken off, or "changes" if nothing is to be. With `privacy` it must be given.
        buffers: Names of floats to average and not optimise, beside BatchNorm's statistics.
        mean_only: Vouches that a strategy's own `aggregate_*` methods and metrics functions need
            nothing but the mean and the total weight.
        helper_timeout: Seconds to wait for the helpers to connect, and for their shares.

    Attributes:
        failures: Why each round of training that failed did so, by its number.
        evaluation_failures: The same for evaluation.
        left_out: For each round of training, by node id, why a sampled node is not in its sum.
        evaluation_left_out: The same for evaluation.
    """

    def __init__(
        self,
        strategy: Strategy,
        *,
        min_clients: int,
        helpers: int = 1,
        encoding: Encoding = Encoding(),
        privacy: Privacy | None = None,
        updates: Updates | None = None,
        buffers: Collection[str] = (),
        mean_only: bool = False,
        helper_timeout: float = 300,
    ) -> None:
        inner.check_strategy(strategy, mean_only)
        if not (isinstance(helper_timeout, int | float) and helper_timeout > 0):
            raise ArgumentError(f"helper_timeout must be seconds above 0, not {helper_timeout!r}")
        self.strategy = strategy
        self.min_clients = checked_integer("min_clients", min_clients, 2, MAX_CLIENTS)
        self.helpers = checked_integer("helpers", helpers, 1, MAX_PARTIES - 1)
        self._terms = JobTerms(self.min_clients, encoding, privacy, updates)
        self._buffers = frozenset([buffers] if isinstance(buffers, str) else buffers)
        inner.check_buffers(strategy, self._buffers, updates)
        self._helper_timeout = helper_timeout
        self._weight_key: str = getattr(strategy, "weighted_by_key", "num-examples")
        self._pending: _Pending | None = None
        self._begin_run()

    @override
    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        *arguments: Any,
        **options: Any,
    ) -> Result:
        """Run `Strategy.start` as a new job, and add each reply to the sum as it arrives.

        If only every evaluation failed, it warns and returns the trained model.

        Raises:
            ArgumentError: The inner strategy would never sample enough clients for evaluation.
            ProtocolError: Every round failed.
        """
        privacy = self._terms.privacy
        if privacy and privacy.rounds and num_rounds > privacy.rounds:
            raise ArgumentError(
                f"num_rounds is {num_rounds:,}, but the privacy budget is for {privacy.rounds:,} "
                "rounds; run fewer, or give Privacy more"
            )
        self._begin_run()
        self._must_check_evaluation = privacy is None
        streaming = Streaming(grid, self._replies_a_pull)
        result = super().start(streaming, initial_arrays, num_rounds, *arguments, **options)
        if self._last_failure and not self._has_opened:
            raise ProtocolError(f"every round of the run failed. The last: {self._last_failure}")
        if self.evaluation_failures and not self._has_evaluated:  # raising would lose the model
            *_, last = self.evaluation_failures.values()
            warning = f"every evaluation of the run failed. The last: {last}"
            logger.error("Falkor: %s", warning)
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        return result

    @override
    def summary(self) -> None:
        logger.info("\t├──> Falkor: %d helpers, min_clients %d", self.helpers, self.min_clients)
        if privacy := self._terms.privacy:
            logger.info("\t├──> %s, so clients send no metrics and do not evaluate", privacy)
        self.strategy.summary()

    @override
    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._pending = None
        template = self._template_of(arrays)
        try:
            clients = self._clients(grid)
            self._check_evaluation_once(clients)
            sent = self.strategy.configure_train(server_round, for_numpy(arrays), config, clients)
            return self._open(self._training, server_round, template, list(sent), grid)
        except ProtocolError as error:
            self._fail_training(server_round, error)
            return []

    @override
    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        pending, self._pending = self._pending, None
        if pending is None:
            return None, None
        self.left_out[server_round] = pending.round.left_out
        try:
            mean, figures = self._finish(pending, replies)
        except (ProtocolError, IntegrityError) as error:
            self._fail_training(server_round, error)
            return None, None
        record = to_record(mean)
        key = getattr(self.strategy, "arrayrecord_key", "arrays")
        content = RecordDict({key: for_numpy(record), "metrics": figures})
        reply = Message(content, reply_to=pending.instruction)
        kept = ArrayRecord(dict(record))  # from a strategy that empties what it is given
        stepped, aggregated = self.strategy.aggregate_train(server_round, [reply])
        averaged = inner.averaged_names(self.strategy, mean, self._buffers, self._terms.updates)
        return stepped and inner.settle(stepped, mean, kept, averaged), aggregated

    @override
    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._pending = None
        if self._terms.privacy or server_round in self.failures:  # which left no new model
            return []
        try:
            sent = self.strategy.configure_evaluate(
                server_round, for_numpy(arrays), config, self._clients(grid)
            )
            return self._open(self._evaluation, server_round, {}, list(sent), grid)
        except ProtocolError as error:
            self._fail_evaluation(server_round, error)
            return []

    @override
    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        pending, self._pending = self._pending, None
        if pending is None:
            return None
        self.evaluation_left_out[server_round] = pending.round.left_out
        try:
            _, figures = self._finish(pending, replies)
        except (ProtocolError, IntegrityError) as error:
            self._fail_evaluation(server_round, error)
            return None
        self._has_evaluated = True
        reply = Message(RecordDict({"metrics": figures}), reply_to=pending.instruction)
        return self.strategy.aggregate_evaluate(server_round, [reply])

    def _begin_run(self) -> None:
        self.failures: dict[int, str] = {}
        self.evaluation_failures: dict[int, str] = {}
        self.left_out: dict[int, dict[int, str]] = {}
        self.evaluation_left_out: dict[int, dict[int, str]] = {}
        self._last_failure = ""
        self._has_opened = self._has_evaluated = self._must_check_evaluation = False
        self._helpers = Helpers(self.helpers, self._helper_timeout)
        self._training = Aggregator(self._helpers, self._terms, self._weight_key)
        for_metrics = JobTerms(self.min_clients, Encoding())
        self._evaluation = Aggregator(self._helpers, for_metrics, self._weight_key)

    def _clients(self, grid: Grid) -> Grid:
        self._helpers.find(grid)
        return ClientsOnly(grid, self._helpers.nodes)

    def _check_evaluation_once(self, clients: Grid) -> None:
        if self._must_check_evaluation:
            self._must_check_evaluation = False
            connected = len(list(clients.get_node_ids()))
            inner.check_can_evaluate(
                self.strategy,
                max(connected, self._helpers.max_clients),  # the rest may still connect
                max(self.min_clients, self._helpers.min_clients),
            )

    def _template_of(self, model: ArrayRecord) -> StateDict:
        if not model or metrics.KEY in model:
            raise ArgumentError("initial_arrays must hold the model, from which the job is made")
        if unknown := self._buffers - model.keys():
            raise ArgumentError(f"buffers has {min(unknown)!r}, which the model does not")
        return template_of(model)

    def _open(
        self,
        aggregator: Aggregator,
        number: int,
        template: StateDict,
        sent: list[Message],
        grid: Grid,
    ) -> list[Message]:
        if sent:
            round_ = aggregator.open(grid, number, template, sent)
            self._pending = _Pending(round_, grid, sent[0], template)
        return sent

    def _finish(
        self, pending: _Pending, replies: Iterable[Message]
    ) -> tuple[StateDict, MetricRecord]:
        pending.round.add(replies)
        result, figures = pending.round.finish(pending.grid)
        mean = narrowed(result.mean, pending.template)
        logger.info("Falkor: opened the mean of %d clients", result.clients)
        self._has_opened = True
        return mean, MetricRecord({**figures, self._weight_key: result.weight})

    def _fail_training(self, number: int, error: Exception) -> None:
        self.failures[number] = str(error)
        self._fail(f"round {number} failed, and the model is unchanged", error)

    def _fail_evaluation(self, number: int, error: Exception) -> None:
        self.evaluation_failures[number] = str(error)
        self._fail(f"round {number} has no evaluation", error)

    def _fail(self, outcome: str, error: Exception) -> None:
        logger.error("Falkor: %s: %s", outcome, error)
        self._last_failure = str(error)
        self._helpers.doubt()

    def _replies_a_pull(self) -> int:
        words = self._pending.round.job.words if self._pending else 1
        return max(1, _BYTES_A_PULL // (words * torch.int64.itemsize))
