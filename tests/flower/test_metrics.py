"""The ServerApp gets the mean of a metric that every client has, and nothing of any other."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from falkor_torch.flower import agreement, metrics
from tests.aggregation.federation import vector
from tests.flower.federation import sending

COUNTS = [617, 1234, 89, 4021]
NUMBERS = st.floats(-1e6, 1e6) | st.integers(-(10**6), 10**6)


def summed(figures, counts=COUNTS):
    return sum(metrics.pack(each, n, len(counts)) for each, n in zip(figures, counts, strict=True))


def looks_random(words):
    return bool((np.abs(words.astype(float)) > 2**24).all()) and len(set(words)) == len(words)


@settings(max_examples=40)
@given(st.dictionaries(st.text(max_size=8), NUMBERS | st.lists(NUMBERS, max_size=5), max_size=8))
def test_equal_metrics_come_back(figures):
    found = metrics.unpack(summed([figures] * 4), 4, sum(COUNTS))
    assert found == {name: pytest.approx(value, abs=3e-8) for name, value in figures.items()}


def test_a_bad_metric_costs_only_itself(tmp_path, caplog):
    figures = [{"loss": x, "time": 1e30, "ok": 1, "long": [0] * 300} for x in (math.nan, 1)]
    federation = sending(tmp_path, [vector(2)] * 2, [1, 10**8], figures)
    assert federation.train()["w"] == 2
    expected = {"loss": math.nan, "time": math.nan, "ok": 1}
    found = dict(federation.result.train_metrics_clientapp[1])
    assert found == pytest.approx(expected, nan_ok=True)
    assert "the metrics ['long'] are left out" in caplog.text
    assert "the metric 'time' will be NaN, as it is 1e+30 here" in caplog.text


def test_metrics_of_different_names_cost_no_update(tmp_path, caplog):
    federation = sending(tmp_path, [vector(2)] * 2, [10**6, 1], [{"a": 1}, {"b": 5}])
    assert federation.train()["w"] == 2
    assert not federation.result.train_metrics_clientapp[1]
    assert "metrics differ in names" in caplog.text


@pytest.mark.parametrize("odd", [{"loss": 0.5, "val_auc": 0.8125}, {}, {"loss": [0.5]}, {"a": 0}])
def test_a_sum_with_an_odd_client_is_random_under_either_key(odd, monkeypatch):
    keys, seal = set(), agreement.seal
    monkeypatch.setattr(agreement, "seal", lambda words, key: keys.add(key) or seal(words, key))
    totals = [summed([{"loss": 0.5}, odd, {"loss": 0.5}, {"loss": 0.5}]) for _ in range(2)]
    assert metrics.unpack(totals[0], 4, sum(COUNTS)) is None
    votes = 2 * 8 * agreement.KEY_BYTES
    assert looks_random(np.concatenate([total[:votes][total[:votes] != 0] for total in totals]))
    assert len(keys) == 2
    for key in keys:  # which a ServerApp can guess, as it knows the app
        for total in totals:
            total[:votes] = seal(np.zeros(1, np.int64), key)[:votes]
        assert looks_random(np.concatenate([agreement.open_sum(total) for total in totals]))


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
def test_a_value_that_cannot_be_summed_shows_only_that_some_client_had_one(bad):
    def opened(place):
        return agreement.open_sum(summed([{"auc": bad if i == place else 0.7} for i in range(4)]))

    sums = np.stack([opened(place) for place in (0, 0, 1, 2, 3)])
    varying = sums[:, (sums != sums[0]).any(0)]
    assert varying.shape == (5, 2)
    assert looks_random(varying.ravel())
    sound = agreement.open_sum(summed([{"auc": 0.7}] * 4))
    assert np.count_nonzero(sums[0] != sound) == 2


@pytest.mark.parametrize("text", [b"{", b"[]", b'{"a":999}', b'{"a":"b"}', b"\xff"])
def test_names_that_no_client_would_write(text, monkeypatch):
    monkeypatch.setattr(metrics, "_text", lambda _: text)
    assert metrics.unpack(metrics.pack({}, 1, 1), 1, 1) is None
