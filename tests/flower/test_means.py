"""The results, among them those that Flower's SecAgg+ gets wrong."""

import math

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.serverapp import strategy as flower

import falkor_torch as ft
from falkor_torch.flower import FalkorStrategy, to_record, to_state_dict
from tests import oracle
from tests.aggregation.federation import vector
from tests.flower.federation import Federation, mean_of, sending


def batch_norm():
    return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FedAvg", {}),
        ("FedProx", {"proximal_mu": 0.3}),
        ("FedAvgM", {"server_momentum": 0.9}),
        ("FedAdam", {}),
        ("FedYogi", {}),
        ("FedAdagrad", {}),
    ],
)
def test_each_strategy_gives_what_it_gives_in_plain_flower(tmp_path, name, options):
    model, goals = {"w": torch.randn(4, 5), "b": torch.randn(())}, torch.randn(4)

    def train(index, model, config):
        if (index, config["server-round"]) == (1, 2):
            raise ConnectionError
        rate = 0.5 - config.get("proximal-mu", 0)
        update = {key: (x + rate * (goals[index] - x)).float() for key, x in model.items()}
        return update, {"num-examples": 10 + index, "loss": 1 / (index + 1), "counts": [index, 2]}

    plain = Federation(tmp_path, train, 4, helpers=0, mods=[])
    expected = getattr(flower, name)(**options).start(plain, ArrayRecord(model), 3)
    secure = Federation(tmp_path, train, 4)
    found = secure.train(model, 3, getattr(flower, name)(**options))
    wanted = {key: x.float() for key, x in to_state_dict(expected.arrays).items()}
    torch.testing.assert_close(found, wanted, rtol=0, atol=2e-6)
    for kind in ("train_metrics_clientapp", "evaluate_metrics_clientapp"):
        ours, theirs = (
            {number: dict(record) for number, record in getattr(result, kind).items()}
            for result in (secure.result, expected)
        )
        assert len(ours) == 3
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-7)


def test_a_trained_batch_norm(tmp_path):
    updates = [batch_norm().state_dict() for _ in range(2)]
    for update in updates:
        update["1.running_var"][0], update["1.num_batches_tracked"] = 5739, torch.tensor(375_272)
    mean = mean_of(tmp_path, updates, [60_000, 50_000])
    oracle.assert_is_mean(mean, updates, [60_000, 50_000])
    batch_norm().load_state_dict(mean, strict=True)


@pytest.mark.parametrize(
    ("update", "weights"),
    [
        (vector(0.5, 1, -2), [60_000] * 10),
        (vector(0.5, 20, -100), [1, 1]),
        (vector(0.5, 1, dtype=torch.float16), [600, 600]),
        (vector(0.5, 1e5, dtype=torch.bfloat16), [600, 600]),
        (vector(2**24 + 1, 2**55 + 1, dtype=torch.int64), [1, 2]),
        (vector(True, False, dtype=torch.bool), [1, 2.0]),
        ({"w": torch.arange(1_100_000.0).view(1000, -1).t()}, [1, 1]),
    ],
)
@pytest.mark.parametrize("inner", [flower.FedAvg, flower.FedAvgM])
def test_equal_updates_come_back_exactly(tmp_path, update, weights, inner):
    mean = mean_of(tmp_path, [update] * len(weights), weights, inner=inner(fraction_evaluate=0))
    torch.testing.assert_close(mean, update, rtol=0, atol=0)


def test_counters_and_small_values(tmp_path):
    counters = [{"n": torch.tensor(n)} for n in (10, 20)]
    torch.testing.assert_close(mean_of(tmp_path, counters), {"n": torch.tensor(15)})
    assert mean_of(tmp_path, [vector(1e-4)] * 2)["w"].item() == pytest.approx(1e-4, abs=3e-8)


def test_a_client_without_examples_abstains_and_hides_nobody(tmp_path):
    updates = [vector(math.nan), vector(2), vector(4)]
    assert mean_of(tmp_path, updates, [0, 5, 5]) == vector(3)
    federation = sending(tmp_path, updates, [0, 0, 5])
    assert "only 1 clients sent an update" in federation.fail()
    assert not federation.requests("share")


def test_a_mean_beyond_the_models_dtype_fails_the_round_and_no_client(tmp_path):
    federation = sending(tmp_path, [vector(1e5), vector(1e5)])
    assert "'w' is beyond torch.float16" in federation.fail(vector(0, dtype=torch.float16))
    assert not any(reply.has_error() for reply in federation.uploads())


def test_an_optimiser_steps_bfloat16_and_replies_may_be_wider(tmp_path):
    federation = sending(tmp_path, [vector(4, dtype=torch.float64)] * 2)
    inner = flower.FedAvgM(server_learning_rate=0.5)
    model = federation.train(vector(0, dtype=torch.bfloat16), 2, inner)
    torch.testing.assert_close(model, vector(3, dtype=torch.bfloat16))


def test_buffers_are_averaged_and_not_optimised(tmp_path):
    model = {**batch_norm().state_dict(), "queue": torch.ones(2)}
    model["1.running_var"][:] = 0.02
    update = {name: tensor // 2 if "num" in name else tensor / 2 for name, tensor in model.items()}
    federation = sending(tmp_path, [update] * 2)
    found = federation.train(model, 2, flower.FedAdam(eta=1), buffers=["queue"])
    for name, tensor in found.items():
        is_parameter = name.endswith("weight") or name == "0.bias"
        assert torch.allclose(tensor, update[name], atol=1e-7) != is_parameter, name


def test_the_compact_encoding_leaves_metrics_exact(tmp_path):
    updates = [{"w": torch.randn(999)} for _ in range(2)]
    federation = sending(tmp_path, updates, [3, 1], [{"seconds": 1000.25}] * 2)
    federation.set_on_clients(bound=8, max_weight=3)
    encoding = ft.Encoding.compact(bound=8, max_weight=3)
    mean = federation.train(updates[0], encoding=encoding)
    oracle.assert_is_mean(mean, updates, [3, 1], encoding.scale_bits(2))
    assert dict(federation.result.train_metrics_clientapp[1]) == {"seconds": 1000.25}


def test_a_strategy_that_applies_changes_keeps_its_buffers(tmp_path):
    class AddsChanges(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            change = to_state_dict(super().aggregate_train(server_round, replies)[0])
            return to_record({name: 1 + tensor for name, tensor in change.items()}), None

    change = {"1.running_var": torch.tensor([-0.25]), "1.batches": torch.tensor([2])}
    inner = AddsChanges(fraction_evaluate=0)
    model = mean_of(tmp_path, [change] * 2, inner=inner, mean_only=True, updates="changes")
    torch.testing.assert_close(model, {name: 1 + tensor for name, tensor in change.items()})


def test_a_subclass_of_an_optimiser_averages_buffers_or_is_refused(tmp_path):
    class Logs(flower.FedAdam):
        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, replies)

    update = {"1.running_var": torch.tensor([0.25]), "1.batches": torch.tensor([100])}
    inner = Logs(fraction_evaluate=0)
    assert mean_of(tmp_path, [update] * 2, inner=inner, mean_only=True) == update
    with pytest.raises(ft.ArgumentError, match="cannot set its buffers"):
        FalkorStrategy(inner, min_clients=2, mean_only=True, updates="changes")


def test_without_noise_a_negative_mean_stays_whatever_its_name(tmp_path):
    update = {"1.running_var": torch.tensor([-0.25])}
    assert mean_of(tmp_path, [update] * 2) == update
