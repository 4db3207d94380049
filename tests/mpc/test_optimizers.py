import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import falkor_torch as ft
from falkor_torch import mpc
from falkor_torch.mpc import means
from tests.aggregation.federation import Federation, aggregate, sent, vector, weightless_uploads
from tests.mpc import oracle

ORDINARY = [
    mpc.FedAvg(lr=0.5),
    mpc.FedAdam(lr=1),
    mpc.FedAdam(lr=1, beta2=0.999, variant="falkor"),
    mpc.FedYogi(lr=1),
    mpc.FedAdagrad(lr=1, beta1=0.5),
]
WEIGHTS = [[1, 1, 1], [0, 5, 1], [3, 600, 77], [60_000, 10**9, 2]]


def name(release):
    return type(release).__name__


def largest_error(release, rng, rounds, largest=8, servers=3, bits=24):
    """Of values from 1e-8 up, with a round of zeros and one at the bound."""
    sizes = np.geomspace(1e-8, largest, 200)
    template = {"w": torch.tensor(sizes)}
    federation = ft.LocalFederation(
        template,
        3,
        min_clients=2,
        servers=servers,
        release=release,
        updates="changes",
        encoding=ft.Encoding(bits),
    )
    expected, error = oracle.Optimizer(release), 0
    for number in range(rounds):
        weights = WEIGHTS[number % len(WEIGHTS)] if largest <= 8 and bits == 24 else WEIGHTS[2]
        values = rng.uniform(-1, 1, (3, 200)) if number != 1 else -np.ones((3, 200))
        updates = torch.tensor(values * sizes * (number != 2))
        step = federation.aggregate((i, {"w": updates[i]}, weights[i]) for i in range(3)).step
        mean = oracle.encoded_sum(updates, weights, bits) / sum(weights)
        error = max(error, abs(step["w"].numpy() - expected.step(mean)).max())
    return error


@pytest.mark.parametrize("release", ORDINARY, ids=name)
def test_steps_match_float64(release, rng):
    assert largest_error(release, rng, rounds=6) < 1e-9


@pytest.mark.parametrize(
    ("release", "options", "limit"),
    [
        (mpc.FedAdam(lr=1), {"servers": 2}, 1e-9),
        (mpc.FedYogi(lr=1), {"servers": 5}, 1e-9),
        (mpc.FedAdam(lr=1, beta1=0, beta2=0, tau=1), {}, 1e-9),
        (mpc.FedAdam(lr=1, tau=1e-9), {"bits": 30}, 1e-5),
        (mpc.FedAdam(lr=1, tau=1e-12, variant="falkor"), {}, 1e-8),
        (mpc.FedAdam(lr=1, tau=1e-5, bound=2**16), {"servers": 2}, 1e-5),
        (mpc.FedAdam(lr=1, bound=256), {"largest": 256}, 1e-8),
        (mpc.FedAdagrad(lr=1, bound=2**16), {"largest": 2**16}, 1e-8),
        (mpc.FedYogi(lr=1, bound=2**16), {"largest": 2**16}, 1e-8),
    ],
)
def test_unusual_settings(release, options, limit, rng):
    assert largest_error(release, rng, rounds=4, **options) < limit


@pytest.mark.parametrize("release", ORDINARY, ids=name)
def test_in_the_clear_with_a_checkpoint(release, rng):
    plain, expected = mpc.PlainOptimizer(release), oracle.Optimizer(release)
    for _ in range(20):
        mean = rng.normal(size=50) * np.geomspace(1e-6, 100, 50)
        given = {"w": torch.tensor(mean)}
        assert plain.step(given)["w"].numpy() == pytest.approx(expected.step(mean), rel=1e-9)
        assert np.array_equal(given["w"], mean)
        state, plain = plain.state_dict(), mpc.PlainOptimizer(release)
        plain.load_state_dict(state)


def test_in_the_clear_bad_input_changes_nothing():
    plain = mpc.PlainOptimizer(mpc.FedAdam())
    with torch.inference_mode():  # which must not stick to the moments
        plain.step(vector(1, 2))
    plain.step(vector(1, 2))
    before = plain.state_dict()
    for call, cause in [
        (lambda: plain.step(vector(1, 2, 3)), "names or shapes"),
        (lambda: plain.step(vector(1, np.nan)), "'w' holds a NaN"),
        (lambda: plain.load_state_dict(vector(1, 2)), "m and v"),
        (lambda: plain.load_state_dict(before | {"v/w": -before["v/w"]}), "m and v"),
        (lambda: plain.load_state_dict(before | {"m/w": torch.zeros(3)}), "m and v"),
        (lambda: mpc.PlainOptimizer(mpc.Newton()), "of type Optimizer"),
    ]:
        with pytest.raises(ft.ArgumentError, match=cause):
            call()
    torch.testing.assert_close(plain.state_dict(), before)


def test_buffers_are_averaged_in_both_forms(monkeypatch):
    monkeypatch.setattr(means, "BLOCK", 40)  # so that blocks cut across tensors
    model = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))
    updates = []
    for count in (10, 2**24 + 1):
        update = {key: torch.randn(t.shape) for key, t in model.state_dict().items()}
        update["1.running_var"] *= 5739
        update["1.num_batches_tracked"] = torch.tensor(count)
        update |= {"named": torch.randn(3) * 100, "empty": torch.zeros(0, 2)}
        update |= {"complex": torch.randn(2, dtype=torch.cfloat), "half": torch.randn(2).half()}
        updates.append(update)
    release = mpc.FedAdam(lr=0.1, buffers={"named": None})
    mean = aggregate(updates, [1, 3]).mean
    for step in (
        aggregate(updates, [1, 3], release=release).step,
        mpc.PlainOptimizer(release).step(mean),
    ):
        assert [(k, t.dtype, t.shape) for k, t in step.items()] == [
            (k, t.dtype, t.shape) for k, t in mean.items()
        ]
        for key, value in mean.items():
            if key in {"named", "1.running_mean", "1.running_var", "1.num_batches_tracked"}:
                torch.testing.assert_close(step[key], value)
            else:
                real = torch.view_as_real if value.is_complex() else torch.clone
                expected = oracle.Optimizer(release).step(real(value).double().numpy())
                assert real(step[key]).numpy() == pytest.approx(expected, rel=2e-3, abs=1e-7)


@pytest.mark.parametrize("bits", [0, 24, 45])
def test_division_holds_at_the_ends_of_the_encoding(bits):
    most, options = 2.0 ** (61 - bits), {"release": mpc.FedAvg(), "encoding": ft.Encoding(bits)}
    for weight in (1, 3, 2**15 + 1):
        value = np.floor(0.999 * most / weight)
        step = aggregate(
            [vector(value, -value, 1, dtype=torch.float64)] * 2, [weight] * 2, **options
        )
        assert step.step["w"].tolist() == pytest.approx([value, -value, 1], rel=2**-47)


def test_integers_are_averaged_exactly_or_refused():
    updates = [{"n": torch.tensor([2**44 - 1, -(2**44)])}] * 2
    assert aggregate(updates, [3, 4], release=mpc.FedAvg()).step["n"].equal(updates[0]["n"])
    with pytest.raises(ft.EncodingError, match="'n' holds an integer beyond"):
        aggregate([{"n": torch.tensor(2**55 + 1)}] * 2, release=mpc.FedAdam())


def test_a_step_beyond_its_dtype_is_an_error_in_both_forms():
    release, update = mpc.FedAvg(lr=2), vector(1, -60_000, dtype=torch.float16)
    with pytest.raises(ft.ProtocolError, match="'w' holds -120000"):
        aggregate([update] * 2, release=release)
    with pytest.raises(ft.ProtocolError, match="'w' holds -120000"):
        mpc.PlainOptimizer(release).step(update)


def test_weights_of_zero_are_an_error():
    with weightless_uploads(), pytest.raises(ft.ProtocolError, match="weight of 0"):
        aggregate([vector(1), vector(2)], release=mpc.FedAvg())


@pytest.mark.parametrize(("value", "cause"), [(-8.01, "holds -8.01.*±8"), (np.nan, "holds nan")])
def test_a_client_refuses_a_value_out_of_range(value, cause):
    with pytest.raises(ft.EncodingError, match=f"'w' {cause}"):
        aggregate([vector(1, 1), vector(8, value)], release=mpc.FedYogi())


def test_adagrad_stops_before_its_state_could_wrap(monkeypatch):
    monkeypatch.setattr(mpc.FedAdagrad, "_most_steps", 1)
    federation = Federation(vector(8), 2, release=mpc.FedAdagrad())
    federation.open(federation.total(federation.uploads(0)))
    with pytest.raises(ft.ProtocolError, match="used up"):
        federation.open(federation.total(federation.uploads(1)))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lr": -1}, "lr must be from"),
        ({"lr": np.nan}, "lr must be from"),
        ({"lr": "0.1"}, "lr must be a number"),
        ({"beta1": 1}, "beta1"),
        ({"beta2": -0.1}, "beta2"),
        ({"tau": 0}, "tau"),
        ({"tau": 1e-12}, "tau"),
        ({"tau": 1e-8}, r"Encoding\(fraction_bits=27\)"),
        ({"bound": np.inf}, "bound"),
        ({"tau": 1e-8, "bound": 1000}, "too few bits"),
        ({"tau": 1e-9, "bound": 1000, "variant": "falkor"}, "too few bits"),
        ({"variant": "adam"}, "'reddi' or 'falkor'"),
        ({"buffers": "w"}, "must be names"),
        ({"buffers": nn.BatchNorm1d(1).named_buffers()}, "must be names"),
        ({"buffers": ["x"]}, "names 'x'"),
    ],
)
def test_bad_settings(settings, cause):
    with pytest.raises(ft.ArgumentError, match=cause):
        Federation(vector(1), release=mpc.FedAdam(**settings))


@pytest.mark.parametrize("release", [*ORDINARY, mpc.FedAvg(lr=1 / 3, buffers=["w"])], ids=name)
def test_settings_survive_the_wire(release):
    privacy = ft.Privacy(clip_norm=0.1, noise_multiplier=1 / 7)
    job = sent(Federation(vector(1), 2, release=release, privacy=privacy).job)
    assert (job.release, job.privacy) == (release, privacy)
    assert type(release)(**dataclasses.asdict(release)) == release
