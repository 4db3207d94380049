"""With privacy=, each client holds to its own budget, and its data never shows in its reply."""

import dataclasses
import math

import pytest
import torch
from flwr.app import ConfigRecord
from flwr.serverapp.strategy import FedAvg

import falkor_torch as ft
from falkor_torch.aggregation import Spending
from falkor_torch.encoding import Layout
from falkor_torch.flower import FalkorStrategy, job_terms, messages, to_record
from tests.aggregation.federation import vector
from tests.flower.federation import Federation, never, sending

FAINT = ft.Privacy(clip_norm=1, noise_multiplier=0.002, rounds=3)
TERMS = {"privacy": FAINT, "updates": "models"}


def limited(federation, epsilon=1e6):
    federation.set_on_clients(epsilon=epsilon, delta=1e-5)
    return federation


def spent(federation, index):
    key = federation.config(federation.clients[index])["falkor-key"]
    with open(key, "rb") as file:
        return Spending.beside(key, ft.Identity.from_bytes(file.read())).rho


def test_the_change_is_clipped_and_each_client_counts_once(tmp_path):
    updates = [vector(130, 140), vector(100.5, 100), vector(100, 100)]
    federation = limited(sending(tmp_path, updates, [1000, 0, 1], [{"loss": 0.5}] * 3))
    model = federation.train(vector(100, 100), inner=FedAvg(), **TERMS)
    torch.testing.assert_close(model, vector(100 + 1.1 / 3, 100 + 0.8 / 3), rtol=0, atol=0.01)
    assert not federation.result.train_metrics_clientapp[1]
    assert not any(m.metadata.message_type == "evaluate" for m, _ in federation.exchanges)
    job = messages.job(federation.requests("upload")[0])
    assert [entry.name for entry in job.layout.entries] == ["w"]


def test_changes_are_clipped_as_they_are(tmp_path):
    federation = limited(sending(tmp_path, [vector(3, 4)] * 2))
    mean = federation.train(vector(100, 100), privacy=FAINT, updates="changes")
    torch.testing.assert_close(mean, vector(0.6, 0.8), rtol=0, atol=0.015)


def test_every_server_adds_its_noise(tmp_path):
    model = {"w": torch.zeros(20_000)}
    privacy = ft.Privacy(clip_norm=1, noise_multiplier=2, rounds=1)
    federation = limited(sending(tmp_path, [model] * 2))
    noise = federation.train(model, privacy=privacy, updates="models")["w"]
    assert noise.std().item() == pytest.approx(math.sqrt(3), rel=0.05)


@pytest.mark.parametrize("updates", ["models", "changes"])
def test_noise_leaves_no_variance_negative(tmp_path, updates):
    model = {"1.running_var": torch.zeros(99)}
    found = limited(sending(tmp_path, [model] * 2)).train(model, privacy=FAINT, updates=updates)
    assert found["1.running_var"].max() > 0
    assert (found["1.running_var"].min() == 0) == (updates == "models")


def fails():
    raise ValueError("a bad record")


@pytest.mark.parametrize(
    "outcome",
    [
        fails,
        lambda: vector(math.nan),
        lambda: vector(1e300, dtype=torch.float64),
        dict,
        lambda: {"module.w": torch.zeros(1)},
        lambda: vector(1, 2),
    ],
)
def test_a_client_that_fails_sends_zeros_and_spends_a_round(tmp_path, caplog, outcome):
    federation = limited(Federation(tmp_path, lambda i, *_: (vector(6) if i else outcome(), {})))
    assert federation.train(vector(5), **TERMS)["w"].item() == pytest.approx(5 + 2 / 3, abs=0.01)
    assert "sending zeros to round 1" in caplog.text
    assert len({len(messages.vector(r, ft.Upload).words) for r in federation.uploads()}) == 1
    assert spent(federation, 0) == spent(federation, 1) == FAINT.rho(1)


def test_a_job_that_is_not_for_the_model_does_not_show_whose_app_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(job_terms.JobTerms, "layout", lambda *_: Layout.of(vector(0)))
    federation = limited(Federation(tmp_path, lambda i, model, _: (model if i else fails(), {})))
    federation.train(vector(0) | {"b": torch.zeros(1)}, **TERMS)
    assert all(reply.has_content() for reply in federation.uploads())


def test_a_clients_limit_holds_across_runs(tmp_path):
    trained = []

    def train(index, model, config):
        trained.append(index)
        return model, {}

    privacy = ft.Privacy.for_budget(epsilon=4, delta=1e-5, rounds=3, clip_norm=1)
    federation, terms = limited(Federation(tmp_path, train), 4), TERMS | {"privacy": privacy}
    federation.train(rounds=2, **terms)
    federation.train(rounds=2, **terms)
    assert list(federation.strategy.failures) == [2]
    assert "past its operator's limit" in federation.fail(**terms)
    assert trained.count(0) == 3


def test_a_client_without_a_limit_refuses_a_job_with_privacy(tmp_path):
    assert "with falkor-epsilon and falkor-delta" in Federation(tmp_path, never).fail(**TERMS)


@pytest.mark.parametrize("inner", [FedAvg(fraction_evaluate=0), FedAvg(fraction_train=0)])
def test_a_client_with_a_limit_sends_nothing_without_noise(tmp_path, inner):
    assert "sends nothing without noise" in limited(Federation(tmp_path, never)).fail(inner=inner)


def test_a_client_refuses_what_the_strategy_never_asks_for(tmp_path):
    federation = limited(Federation(tmp_path))
    federation.train(**TERMS)
    request = federation.requests("upload")[0]
    request.metadata.message_type = "evaluate"
    assert "has no evaluation" in federation.answer(request).error.reason
    job, endless = messages.job(request), dataclasses.replace(FAINT, rounds=None)
    job = ft.Job(job.layout, job.servers, min_clients=2, privacy=endless, updates="models")
    request.content["falkor"]["job"] = job.to_bytes()
    assert "not one that FalkorStrategy makes" in federation.answer(request).error.reason


def test_the_budget_ends_a_loop_of_the_users_own(tmp_path):
    grid = limited(Federation(tmp_path))
    strategy = FalkorStrategy(FedAvg(), min_clients=2, helpers=2, **TERMS)
    with pytest.raises(ft.ArgumentError, match="num_rounds is 4, but the privacy budget is for 3"):
        strategy.start(grid, to_record(vector(0)), num_rounds=4)
    for number in range(4):
        model = to_record(vector(*[0] * (1 + number // 2)))  # another shape starts another job
        sent = strategy.configure_train(number, model, ConfigRecord(), grid)
        strategy.aggregate_train(number, grid.send_and_receive(sent))
    assert list(strategy.failures) == [3]
    assert "budget of 3 rounds is spent" in strategy.failures[3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"updates": None}, "say what clients hand in"),
        ({"privacy": dataclasses.replace(FAINT, rounds=None)}, "give Privacy rounds="),
        ({"encoding": ft.Encoding.compact(bound=1, max_weight=1)}, "no room for privacy="),
    ],
)
def test_terms_that_cannot_work_are_refused_at_once(change, message):
    with pytest.raises(ft.ArgumentError, match=message):
        FalkorStrategy(FedAvg(), min_clients=2, **TERMS | change)


def test_a_model_with_a_counter_is_refused_before_anyone_trains(tmp_path):
    with pytest.raises(ft.ArgumentError, match=r"'num_batches_tracked' has dtype torch\.int64"):
        limited(Federation(tmp_path, never)).train(torch.nn.BatchNorm1d(2).state_dict(), **TERMS)
