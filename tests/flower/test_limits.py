"""Whether a client replies does not depend on any limit that the ServerApp chooses."""

import math
from types import SimpleNamespace

import pytest
import torch
from flwr.app import RecordDict
from flwr.serverapp.strategy import FedAvg

import falkor_torch as ft
from falkor_torch.flower import job_terms, limits, messages, metrics, to_record
from tests.aggregation.federation import vector
from tests.flower.federation import Federation, never, sending

COUNTS = [617, 1234, 89, 4021]


def replied(federation):
    return [reply.has_content() for reply in federation.uploads()]


def assert_spoiled(federation, *arguments, **options):
    assert "look in the nodes' own logs" in federation.fail(*arguments, **options)
    uploads = [messages.vector(reply, ft.Upload).words for reply in federation.uploads()]
    assert len({len(words) for words in uploads}) == 1
    assert all(words.abs().min() > 2**24 for words in uploads)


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


def test_the_compact_bound_is_on_the_change(tmp_path):
    federation = sending(tmp_path, [vector(1001), vector(1002)])
    federation.set_on_clients(bound=4, max_weight=1)
    encoding = ft.Encoding.compact(bound=4, max_weight=1)
    assert federation.train(vector(1000), encoding=encoding) == vector(1001.5)
    assert_spoiled(federation, vector(997.5), encoding=encoding)
    assert_spoiled(federation, vector(1000), encoding=encoding, updates="changes")


def test_a_second_record_does_not_show_whose_change_crosses_the_bound(tmp_path):
    class TwoRecords(FedAvg):
        def configure_train(self, *arguments):
            sent = super().configure_train(*arguments)
            sent[0].content["other"] = to_record(vector(0))
            return sent

    federation = Federation(tmp_path)
    federation.set_on_clients(bound=4, max_weight=1)
    encoding = ft.Encoding.compact(bound=4, max_weight=1)
    assert_spoiled(federation, vector(2.5), inner=TwoRecords(), encoding=encoding)


def test_a_weight_above_the_nodes_own_limit_drops_out(tmp_path, caplog):
    federation = sending(tmp_path, [vector(1), vector(3), vector(4)], [1, 1, 2])
    federation.set_on_clients(bound=4, max_weight=1)
    assert federation.train(encoding=ft.Encoding.compact(bound=4, max_weight=1)) == vector(2)
    assert "above this client's falkor-max-weight of 1" in caplog.text


def cheat(monkeypatch, layout=None, **terms):
    def job(honest_layout, servers, **honest):
        return ft.Job(layout or honest_layout, servers, **honest | terms)

    monkeypatch.setattr(job_terms, "Job", job)


@pytest.mark.parametrize(
    "layout", [metrics.placeholder() | vector(0, dtype=torch.float16), vector(0)]
)
def test_a_job_with_a_layout_of_the_serverapps_own_is_refused(tmp_path, monkeypatch, layout):
    cheat(monkeypatch, layout)
    assert "not one that FalkorStrategy makes" in Federation(tmp_path, never).fail()


def test_a_large_client_and_a_large_metric_count_in_full(tmp_path, monkeypatch):
    cheat(monkeypatch, max_clients=101)
    updates, figures = [vector(2e4, 0), vector(2e4, 1)], [{"mse": 2e5}] * 2
    federation = sending(tmp_path, updates, [4000, 12_000], figures)
    assert federation.train(vector(0, 0))["w"].tolist() == [2e4, 0.75]
    assert federation.result.train_metrics_clientapp[1]["mse"] == 2e5


@pytest.mark.parametrize(
    ("update", "model"),
    [
        (vector(1e8), vector(0)),
        (vector(0), vector(1e8)),
        (vector(0), vector(complex(0, 1e8), dtype=torch.complex128)),
        (vector(0, 0), vector(math.inf, 1e8)),
        (vector(2**41, 0), vector(2**41, 1e8)),
        (vector(1e300, dtype=torch.float64), vector(2**40)),
        (vector(2**50, dtype=torch.int64), vector(0, dtype=torch.int64)),
        (vector(2**50, dtype=torch.int64), vector(0)),
    ],
)
def test_a_value_beyond_the_jobs_range_fails_the_round_and_shows_no_client(
    tmp_path, caplog, update, model
):
    assert_spoiled(sending(tmp_path, [update] * 4, COUNTS), model)
    assert "do not fit the job" in caplog.text
    assert "set falkor-fraction-bits" in caplog.text


def test_nor_does_a_weight_beyond_it(tmp_path):
    assert_spoiled(sending(tmp_path, [vector(0)] * 2, [1, 2**62]))


def test_a_client_that_has_diverged_drops_out_whatever_the_range(tmp_path):
    federation = sending(tmp_path, [vector(1), vector(3), vector(-(2**41))])
    federation.set_on_clients(fraction_bits=0)
    assert federation.train(encoding=ft.Encoding(0)) == vector(2)
    assert replied(federation) == [True, True, False]


@pytest.mark.parametrize("is_readable", [True, False])
def test_a_model_at_the_limit_of_divergence_does_not_sort_clients_by_their_changes(is_readable):
    model = to_record(vector(2**40 - 1, dtype=torch.float64))
    if not is_readable:
        model["w"].data = b"another format"
    instruction = SimpleNamespace(content=RecordDict({"arrays": model}))
    limits.check_not_diverged(vector(2**40 + 1, dtype=torch.float64), instruction)
    with pytest.raises(ft.EncodingError, match="reaches nan"):
        limits.check_not_diverged(vector(2**41, math.nan), instruction)
