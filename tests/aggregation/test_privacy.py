import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import falkor_torch as ft
from falkor_torch import mpc
from falkor_torch.aggregation.options import Options
from tests.aggregation.federation import Federation, aggregate, sent, vector

PRIVACY = ft.Privacy(clip_norm=0.5, noise_multiplier=3)
FAINT = ft.Privacy(clip_norm=5, noise_multiplier=1e-9)
ZEROS = {"w": torch.zeros(40_000, dtype=torch.float64)}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_clients_clip_over_all_tensors_and_count_once(dtype):
    def update(first, second):
        return vector(first, dtype=dtype) | {"z": torch.tensor([second * 1j], dtype=torch.cdouble)}

    updates = [update(3 * 2**14, 4 * 2**14), update(1, 2), update(1, 1)]
    result = aggregate(updates, [600, 7, 0], privacy=FAINT)
    assert (result.weight, result.clients) == (3, 3)
    torch.testing.assert_close(result.mean, update(4 / 3, 6 / 3), atol=1e-6, rtol=0)


def test_a_low_precision_update_is_not_rounded_past_the_clip_norm():
    updates = [{"w": torch.randn(1000).bfloat16() * 50, "probe": torch.zeros(1)}] * 2
    federation = Federation(updates[0], 2, privacy=FAINT)
    total = federation.total(federation.uploads(0, updates))
    words = total.words + sum(share.words for share in federation.shares(total))
    assert float(words[:1000].double().norm()) / 2**25 == pytest.approx(5, abs=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e154, 1e300])
def test_clipping_hides_no_nan(value):
    update = vector(1, value, dtype=torch.float64)
    with pytest.raises(ft.EncodingError, match="'w' holds"):
        aggregate([update | {"z": update["w"]}] * 2, privacy=PRIVACY)


@pytest.mark.parametrize("servers", [2, 4])
@pytest.mark.parametrize("release", [None, mpc.FedAvg()])
def test_each_server_adds_the_full_noise(servers, release):
    result = aggregate([ZEROS] * 5, servers=servers, privacy=PRIVACY, release=release)
    noise = (result.step if release else result.mean)["w"]
    assert float(noise.std()) == pytest.approx(1.5 * math.sqrt(servers) / 5, rel=0.03)
    assert abs(float(noise.mean())) < 0.02


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
def test_noise_beyond_the_dtype_is_an_error(dtype):
    privacy = ft.Privacy(clip_norm=1e4, noise_multiplier=20)
    with pytest.raises(ft.ProtocolError, match="mean of 'w' is beyond"):
        aggregate([{"w": torch.zeros(100, dtype=dtype)}] * 2, privacy=privacy)


def test_an_adaptive_optimiser_takes_noise_far_beyond_its_bound():
    privacy, release = ft.Privacy(clip_norm=100, noise_multiplier=10), mpc.FedAdagrad(lr=1)
    step = aggregate([{"w": torch.zeros(500)}] * 2, privacy=privacy, release=release).step["w"]
    assert 0.999 < float(step.abs().median()) <= float(step.abs().max()) <= 1


def test_noise_is_fixed_for_a_round_and_new_for_the_next(tmp_path):
    stores = [tmp_path / "0", tmp_path / "1"]
    federation = Federation(ZEROS, 2, stores=stores, privacy=PRIVACY)
    first = federation.total(federation.uploads(0))
    shares = federation.shares(first)
    second = federation.total(federation.uploads(1))
    restarted = ft.Server(federation.job, sent(federation.identities[0]), store=stores[0])
    assert restarted.share(first.cohort) == shares[0]
    noises = torch.stack([federation.open(total).mean["w"] for total in (first, second)])
    assert abs(float(noises.corrcoef()[0, 1])) < 0.04
    assert restarted.epsilon(1e-6) == PRIVACY.epsilon(2, 1e-6)


@pytest.mark.parametrize(("z", "rounds", "delta"), [(1, 1, 1e-5), (3, 50, 1e-6), (30, 9, 1e-9)])
def test_epsilon_agrees_with_opacus_and_opendp(z, rounds, delta):
    import opendp.prelude as dp
    from opacus.accountants.analysis import rdp

    ours = ft.Privacy(clip_norm=2, noise_multiplier=z).epsilon(rounds, delta)
    orders = (1 + np.geomspace(0.1, 1000, 3000)).tolist()
    spent = rdp.compute_rdp(q=1, noise_multiplier=z, steps=rounds, orders=orders)
    assert ours == pytest.approx(
        rdp.get_privacy_spent(orders=orders, rdp=spent, delta=delta)[0], 1e-5
    )
    dp.enable_features("contrib")
    gaussian = dp.m.make_gaussian(dp.atom_domain(T=int), dp.absolute_distance(T=int), float(z))
    composed = dp.c.make_zCDP_to_approxDP(dp.c.make_composition([gaussian] * rounds))
    assert ours == pytest.approx(composed.map(1).epsilon(delta), rel=1e-5)


def test_a_local_federation_counts_its_rounds():
    federation = ft.LocalFederation(vector(1), 2, min_clients=2, privacy=PRIVACY, updates="changes")
    assert federation.epsilon(1e-5) == 0
    for _ in range(3):
        federation.aggregate((index, vector(1), 1) for index in range(2))
    assert copy.deepcopy(federation).epsilon(1e-5) == PRIVACY.epsilon(3, 1e-5)
    assert ft.LocalFederation(vector(1), 2, min_clients=2).epsilon(1e-5) == math.inf


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf, "1", None])
def test_bad_settings(value):
    for call in (
        lambda: ft.Privacy(clip_norm=value, noise_multiplier=1),
        lambda: ft.Privacy(clip_norm=1, noise_multiplier=value),
        lambda: PRIVACY.epsilon(1, value),
    ):
        with pytest.raises(ft.ArgumentError, match="must be"):
            call()


COMPACT = ft.Encoding.compact(bound=1, max_weight=1)
LOUD = ft.Privacy(clip_norm=1e4, noise_multiplier=1e3)


@pytest.mark.parametrize(
    ("template", "settings", "cause"),
    [
        (vector(1, dtype=torch.int64), {"privacy": PRIVACY}, "'w' has dtype torch.int64"),
        (vector(1), {"privacy": LOUD, "encoding": ft.Encoding(40)}, "could overflow"),
        (vector(1), {"privacy": LOUD, "release": mpc.FedAdam()}, "noisy mean could reach"),
        (vector(1), {"privacy": PRIVACY, "encoding": COMPACT}, "compact"),
        (vector(1), {"release": mpc.FedAvg(), "encoding": COMPACT}, "compact"),
        (vector(1), {"release": mpc.FedAvg}, r"one of mpc.Newton\(\)"),
        (vector(1), {"privacy": 1.0}, "of type Privacy"),
    ],
)
def test_bad_jobs(template, settings, cause):
    with pytest.raises(ft.ArgumentError, match=cause):
        Federation(template, **settings)


@given(st.integers(0, 200), st.integers(0, 9), st.text('0123456789e-.,:[]{}" Nnul', max_size=6))
def test_edited_options_are_refused_or_survive_another_trip(start, cut, new):
    text = Options(PRIVACY, mpc.FedAdam(buffers=["w"])).to_text()
    text = text[:start] + new + text[start + cut :]
    for version in (1, 2):
        try:
            decoded = Options.from_text(text, version)
        except ft.ArgumentError:
            continue
        assert Options.from_text(decoded.to_text(), 2) == decoded
