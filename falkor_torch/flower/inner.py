"""Which strategies can work from the mean alone, and what is kept of their result."""

from collections.abc import Collection

from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAdagrad, FedAdam, FedAvg, FedAvgM, FedYogi, Strategy
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from falkor_torch.aggregation.output import Updates
from falkor_torch.encoding import StateDict
from falkor_torch.errors import ArgumentError
from falkor_torch.flower import arrays

_OPTIMISERS = (FedAvgM, FedAdam, FedYogi, FedAdagrad)
_MEAN_ONLY = (Strategy, FedAvg, *_OPTIMISERS)
_METRICS_FUNCTIONS = ("train_metrics_aggr_fn", "evaluate_metrics_aggr_fn")
_STATISTICS = ("running_mean", "running_var")


def check_strategy(strategy: object, mean_only: bool) -> None:
    """Refuse a strategy that would take the one mean that it gets for a single update."""
    if not isinstance(strategy, Strategy):
        raise ArgumentError(
            f"expected a strategy from flwr.serverapp.strategy, such as FedAvg(), not {strategy!r}"
        )
    name = type(strategy).__name__
    if type(strategy).start is not Strategy.start:
        raise ArgumentError(
            f"{name} has its own start(), which would not run; subclass FalkorStrategy instead"
        )
    own = []
    for method in ("aggregate_train", "aggregate_evaluate"):
        for parent in type(strategy).__mro__:
            if parent in _MEAN_ONLY or method not in vars(parent):
                continue
            if parent.__module__.startswith("flwr."):
                raise ArgumentError(
                    f"{name} needs each client's own update, which secure aggregation hides; use "
                    "FedAvg, FedProx, FedAvgM, FedAdam, FedYogi or FedAdagrad"
                )
            own.append(method)
    for key in _METRICS_FUNCTIONS:
        if getattr(strategy, key, None) not in (None, aggregate_metricrecords):
            own.append(key)
    if own and not mean_only:
        raise ArgumentError(
            f"{name} has its own {own[0]}, which would get one reply with the weighted mean in "
            "place of each client's, so that a sum or a maximum in it would be a mean; remove it, "
            "or if the mean and the total weight are all that it needs, pass mean_only=True"
        )


def check_buffers(strategy: Strategy, buffers: Collection[str], updates: Updates | None) -> None:
    """Refuse a strategy whose buffers would be wrong either way, as its replies could be either."""
    if _may_apply_changes(strategy, updates) and (buffers or isinstance(strategy, _OPTIMISERS)):
        raise ArgumentError(
            f'with updates="changes" and its own aggregate_train, {type(strategy).__name__} could '
            "take the mean for a model or for a change, so Falkor cannot set its buffers; have the "
            'clients reply with trained models, and use updates="models"'
        )


def _may_apply_changes(strategy: Strategy, updates: Updates | None) -> bool:
    is_flowers = type(strategy).aggregate_train.__module__.startswith("flwr.")
    return updates == "changes" and not is_flowers


def check_can_evaluate(strategy: Strategy, clients: int, min_clients: int) -> None:
    """Refuse a strategy that would sample too few for evaluation, though there are enough."""
    if not isinstance(strategy, FedAvg) or not strategy.fraction_evaluate:
        return
    if type(strategy).configure_evaluate is not FedAvg.configure_evaluate:
        return
    sampled = max(int(clients * strategy.fraction_evaluate), strategy.min_evaluate_nodes)
    if sampled < min_clients <= clients:
        raise ArgumentError(
            f"every evaluation would fail, as {type(strategy).__name__} samples {sampled:,} of "
            f"{clients:,} clients for it and a cohort needs {min_clients:,}; give it "
            f"min_evaluate_nodes={min_clients}, or fraction_evaluate=0"
        )


def settle(
    stepped: ArrayRecord, mean: StateDict, as_record: ArrayRecord, averaged: Collection[str]
) -> ArrayRecord:
    """Put the mean in place of what is only `averaged`, and restore the model's dtypes."""
    settled = ArrayRecord()
    for name, array in stepped.items():
        if name in averaged:
            settled[name] = as_record[name]
        elif name in mean and array.dtype != as_record[name].dtype:
            settled[name] = arrays.to_array(arrays.view(name, array).to(mean[name].dtype))
        else:
            settled[name] = array
    return settled


def averaged_names(
    strategy: Strategy, mean: StateDict, buffers: Collection[str], updates: Updates | None
) -> set[str]:
    """Return the entries that are no parameters, unless the strategy applies changes itself.

    Flower's optimisers would turn a variance negative, and its averaging a counter into a float.
    """
    if _may_apply_changes(strategy, updates):
        return set()
    return {
        name
        for name, tensor in mean.items()
        if not arrays.is_float(tensor.dtype) or name in buffers or name.endswith(_STATISTICS)
    }
