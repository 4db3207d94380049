"""Flower's own SecAgg+ workflow and client mod, with their defaults, joined in one process."""

import logging
import os
import time
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import Code, FitIns, FitRes, Parameters, Status, ndarrays_to_parameters
from flwr.common.secure_aggregation.ndarrays_arithmetic import parameters_subtraction
from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen
from flwr.compat.common import recorddict_compat as compat
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.server.workflow.default_workflows import default_fit_workflow
from flwr.server.workflow.secure_aggregation.secaggplus_workflow import WorkflowState
from flwr.supercore.task_identity import TaskIdentity
from numpy.typing import NDArray

from testbed.flower_nodes import Nodes

_NO_MODEL = Parameters([], "")


class Seconds(NamedTuple):
    """The fastest client's masking stage, and the server's own part of the unmask stage."""

    mask: float
    unmask: float


def run_round(arrays: list[NDArray[Any]], clients: int, weight: int, masks: int) -> Seconds:
    """Run a round with no dropout, in which each client adds `masks` masks."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    nodes = _Nodes(FitRes(Status(Code.OK, ""), ndarrays_to_parameters(arrays), weight, {}), clients)
    workflow = SecAggPlusWorkflow(num_shares=masks, reconstruction_threshold=masks - 1)
    arguments = cast(Any, nodes), cast(Any, _server_context(nodes.contexts)), WorkflowState()
    if not (workflow.setup_stage(*arguments) and workflow.share_keys_stage(*arguments)):
        raise AssertionError("SecAgg+ did not start")
    workflow.collect_masked_vectors_stage(*arguments)
    mask = min(nodes.seconds)
    start = time.perf_counter()
    if not workflow.unmask_stage(*arguments):
        raise AssertionError("SecAgg+ did not finish")
    return Seconds(mask, time.perf_counter() - start - sum(nodes.seconds))


def legacy_round(
    arrays: list[NDArray[Any]], clients: int, weight: int, masks: int | None
) -> tuple[Nodes, Callable[[], object]]:
    """Prepare a whole round of Flower's legacy API: plain, or with SecAgg+ if `masks`."""
    app = ClientApp(mods=[secaggplus_mod] if masks else [])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters(arrays), weight, {})
        return Message(compat.fitres_to_recorddict(result, False), reply_to=message)

    grid = Nodes(app, [{}] * clients)
    state = _server_state(ndarrays_to_parameters(arrays))
    context = LegacyContext(Context(grid.run.run_id, 0, {}, state, {}), strategy=FedAvg())
    for node in grid.get_node_ids():
        context.client_manager.register(GridClientProxy(node, grid, grid.run.run_id))
    workflow = SecAggPlusWorkflow(masks, masks - 1) if masks else default_fit_workflow
    initial = state[MAIN_PARAMS_RECORD]

    def one_round() -> None:
        workflow(grid, context)
        if context.state[MAIN_PARAMS_RECORD] is initial:
            raise AssertionError("the round failed")

    return grid, one_round


def remove_masks(total: list[NDArray[Any]], clients: int) -> None:
    """Do the core of the unmask stage alone: no seed recovery, decoding or serialisation."""
    for _ in range(clients):
        mask = pseudo_rand_gen(os.urandom(32), 2**32, [array.shape for array in total])
        total = parameters_subtraction(total, mask)


class _Nodes:
    """Stands in for Flower's grid, and times the mod on each node."""

    def __init__(self, result: FitRes, clients: int) -> None:
        self.contexts = {n: Context(1, n, {}, RecordDict(), {}) for n in range(2, clients + 2)}
        self.seconds: list[float] = []
        self._result = result

    def send_and_receive(self, messages: Iterable[Message], timeout: object) -> list[Message]:
        self.seconds, replies = [], []
        for message in messages:
            # Nodes get copies on a real grid, and the mod edits what it gets.
            records = message.content.config_records
            content = message.content.copy()
            content.update({name: ConfigRecord(dict(record)) for name, record in records.items()})
            message.content = content
            start = time.perf_counter()
            context = self.contexts[message.metadata.dst_node_id]
            replies.append(secaggplus_mod(message, context, self._train))
            self.seconds.append(time.perf_counter() - start)
        return replies

    def _train(self, message: Message, context: Context) -> Message:
        return Message(compat.fitres_to_recorddict(self._result, True), reply_to=message)


def _server_state(model: Parameters) -> RecordDict:
    state = RecordDict()
    state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
    state[MAIN_PARAMS_RECORD] = compat.parameters_to_arrayrecord(model, True)
    return state


def _server_context(nodes: Iterable[int]) -> SimpleNamespace:
    sampled = [(SimpleNamespace(node_id=node), FitIns(_NO_MODEL, {})) for node in nodes]
    return SimpleNamespace(
        state=_server_state(_NO_MODEL),
        client_manager=SimpleNamespace(num_available=sampled.__len__),
        strategy=SimpleNamespace(
            configure_fit=lambda *_: sampled, aggregate_fit=lambda *_: (None, {})
        ),
    )
