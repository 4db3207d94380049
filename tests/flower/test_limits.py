"""Whether a client replies does not depend on any limit that the ServerApp chooses."""

import pytest
import torch

import falkor_torch as ft
from falkor_torch.flower import job_terms, metrics
from tests.aggregation.federation import vector
from tests.flower.federation import Federation, never, sending

COUNTS = [617, 1234, 89, 4021]


def replied(federation):
    return [reply.has_content() for reply in federation.uploads()]


@pytest.mark.parametrize(
    ("settings", "encoding"),
    [
        ({}, ft.Encoding.compact(bound=8, max_weight=1000)),
        ({}, ft.Encoding(50)),
        ({}, ft.Encoding(0)),
        ({"bound": 8, "max_weight": 5000}, ft.Encoding.compact(bound=8, max_weight=1000)),
        ({"bound": 8, "max_weight": 5000}, ft.Encoding.compact(bound=1, max_weight=5000)),
    ],
)
def test_another_encoding_is_refused_before_training(tmp_path, settings, encoding):
    federation = Federation(tmp_path, never)
    federation.set_on_clients(**settings)
    assert f"the job has {encoding}, but this client takes" in federation.fail(encoding=encoding)


def test_an_operator_may_agree_to_another_encoding(tmp_path):
    federation = sending(tmp_path, [vector(2**-30)] * 2)
    federation.set_on_clients(fraction_bits=30)
    assert federation.train(encoding=ft.Encoding(30)) == vector(2**-30)


def test_the_compact_bound_is_on_the_change_unless_the_operator_says_otherwise(tmp_path):
    federation = sending(tmp_path, [vector(1001), vector(1002)])
    federation.set_on_clients(bound=4, max_weight=1)
    encoding = ft.Encoding.compact(bound=4, max_weight=1)
    assert federation.train(vector(1000), encoding=encoding) == vector(1001.5)
    federation.set_on_clients(updates="changes")
    assert "falkor-updates is 'changes'" in federation.fail(vector(1000), encoding=encoding)


def cheat(monkeypatch, layout=None, **terms):
    def job(honest_layout, servers, **honest):
        return ft.Job(layout or honest_layout, servers, **honest | terms)

    monkeypatch.setattr(job_terms, "Job", job)


def test_a_job_with_less_room_is_refused_before_training(tmp_path, monkeypatch):
    cheat(monkeypatch, max_clients=101)
    assert "falkor-max-clients is 100" in Federation(tmp_path, never).fail()


@pytest.mark.parametrize(
    "layout", [metrics.placeholder() | vector(0, dtype=torch.float16), vector(0)]
)
def test_a_job_with_a_layout_of_the_serverapps_own_is_refused(tmp_path, monkeypatch, layout):
    cheat(monkeypatch, layout)
    assert "not one that FalkorStrategy makes" in Federation(tmp_path, never).fail()


@pytest.mark.parametrize("max_clients", [4, 100])
@pytest.mark.parametrize("model", [0, 137_000, -137_000])
def test_the_limit_on_values_is_the_same_for_every_job_and_small_count(
    tmp_path, monkeypatch, max_clients, model
):
    cheat(monkeypatch, max_clients=max_clients)
    values = [137_000, -137_000, 138_000, 138_000]
    federation = sending(tmp_path, [vector(x) for x in values], [10_000, 10_000, 1, 10_000])
    assert federation.train(vector(model)) == vector(0)
    assert replied(federation) == [True, True, False, False]


@pytest.mark.parametrize("model", [1e6, 1e7, 1e8, 1e9])
def test_a_huge_model_does_not_sort_clients_by_their_counts(tmp_path, model):
    federation = Federation(
        tmp_path, lambda i, told, _: (vector(told["w"].item() / 2), {"num-examples": COUNTS[i]}), 4
    )
    federation.fail(vector(model))
    assert replied(federation) == [False] * 4


def test_a_large_count_lowers_the_limit_by_tenfolds_and_the_log_names_the_cure(tmp_path, caplog):
    federation = sending(tmp_path, [vector(20_000)] * 4, [1, 10_000, 10_001, 100_000])
    federation.train()
    assert replied(federation) == [True, True, False, False]
    assert caplog.text.count("sent: 'w' reaches 20000") == 2
    assert "within ±13743.9; lower its falkor-max-clients" in caplog.text
    federation.set_on_clients(max_clients=4)
    federation.train()
    assert all(replied(federation))
