"""The results, among them those that Flower's SecAgg+ gets wrong."""

import math

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.serverapp import strategy as flower
from hypothesis import given, settings
from hypothesis import strategies as st

import falkor_torch as ft
from falkor_torch.flower import metrics, to_state_dict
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


def test_counters_small_values_and_a_weight_of_zero(tmp_path):
    counters = [{"n": torch.tensor(n)} for n in (10, 20)]
    torch.testing.assert_close(mean_of(tmp_path, counters), {"n": torch.tensor(15)})
    assert mean_of(tmp_path, [vector(1e-4)] * 2)["w"].item() == pytest.approx(1e-4, abs=3e-8)
    assert mean_of(tmp_path, [vector(1), vector(2)], [0, 5])["w"].item() == 2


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
    encoding = ft.Encoding.compact(bound=8, max_weight=3)
    mean = federation.train(updates[0], encoding=encoding)
    oracle.assert_is_mean(mean, updates, [3, 1], encoding.scale_bits(2))
    assert dict(federation.result.train_metrics_clientapp[1]) == {"seconds": 1000.25}


def test_a_bad_metric_costs_only_itself(tmp_path, caplog):
    figures = [{"loss": x, "time": 1e30, "ok": 1, "long": [0] * 300} for x in (math.nan, 1)]
    federation = sending(tmp_path, [vector(2)] * 2, [1, 10**8], figures)
    assert federation.train()["w"] == 2
    expected = {"loss": math.nan, "time": math.nan, "ok": 1}
    assert dict(federation.result.train_metrics_clientapp[1]) == pytest.approx(
        expected, nan_ok=True
    )
    assert "the metrics ['long'] are left out" in caplog.text


def test_metrics_of_different_names_are_not_mixed_up(tmp_path, caplog):
    federation = sending(tmp_path, [vector(2)] * 2, [10**6, 1], [{"a": 1}, {"b": 5}])
    assert federation.train()["w"] == 2
    assert not federation.result.train_metrics_clientapp[1]
    assert "metrics differ in names" in caplog.text


NUMBERS = st.floats(-1e6, 1e6) | st.integers(-(10**6), 10**6)


@settings(max_examples=40)
@given(st.dictionaries(st.text(max_size=8), NUMBERS | st.lists(NUMBERS, max_size=5), max_size=8))
def test_metrics_survive_packing(figures):
    packed, left_out = metrics.pack(figures, 2**50)
    assert not left_out
    assert metrics.unpack(packed) == {k: pytest.approx(v, abs=3e-8) for k, v in figures.items()}


@pytest.mark.parametrize("text", [b"{", b"[]", b'{"a":999}', b'{"a":"b"}', b"\xff"])
def test_names_that_no_client_would_write(text):
    packed, _ = metrics.pack({}, 1)
    names = metrics._name_words(text)
    packed[: len(names)] = torch.tensor(names)
    assert metrics.unpack(packed) is None
