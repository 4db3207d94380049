"""What clients hand in, and the round's model that is taken off it."""

import copy

import pytest
import torch

import falkor_torch as ft
from falkor_torch import mpc
from tests.aggregation.federation import Federation, aggregate, sent, vector

FAINT = ft.Privacy(clip_norm=1, noise_multiplier=1e-9)
COMPACT = ft.Encoding.compact(bound=0.5, max_weight=1)


def train_in_place(model, start, clients):
    """Each moves every weight by its own small amount, in the one model."""
    for index in range(clients):
        model.load_state_dict(start)
        with torch.no_grad():
            for weight in model.parameters():
                weight += 0.001 * (index + 1)
        yield index, model.state_dict(), 1


@pytest.mark.parametrize("terms", [{}, {"privacy": FAINT}, {"encoding": COMPACT}], ids=str)
def test_the_live_model_may_be_trained_in_place(terms):
    model = torch.nn.Linear(40, 30).apply(lambda layer: torch.nn.init.normal_(layer.weight, 5))
    start = copy.deepcopy(model.state_dict())
    federation = ft.LocalFederation(start, 3, min_clients=3, updates="models", **terms)
    mean = federation.aggregate(train_in_place(model, start, 3), model=model.state_dict()).mean
    expected = {name: tensor + 0.002 for name, tensor in start.items()}
    torch.testing.assert_close(dict(mean), expected, atol=2e-6, rtol=0)


def test_privacy_clips_the_change_and_not_the_model():
    start, ends = vector(100, -50), [vector(103, -46), vector(100, -50.5)]
    mean = aggregate(ends, model=start, privacy=FAINT, updates="models").mean["w"]
    assert mean.tolist() == pytest.approx([100 + 0.6 / 2, -50 + (0.8 - 0.5) / 2], abs=1e-5)


def test_noise_leaves_no_variance_of_a_model_negative():
    state = {"1.running_var": torch.zeros(99), "1.running_mean": torch.zeros(99)}
    privacy = ft.Privacy(clip_norm=1, noise_multiplier=1)
    mean = aggregate([state] * 2, model=state, privacy=privacy, updates="models").mean
    assert mean["1.running_mean"].min() < mean["1.running_var"].min() == 0


def test_an_optimiser_steps_by_the_old_model_minus_the_new():
    start = vector(100, -50) | {"n": torch.tensor(5), "u": torch.tensor(1, dtype=torch.uint8)}
    end = vector(100.25, -51) | {"n": torch.tensor(8), "u": torch.tensor(3, dtype=torch.uint8)}
    step = aggregate([end] * 2, model=start, release=mpc.FedAvg(), updates="models").step
    torch.testing.assert_close({name: start[name] - step[name] for name in step}, end)
    still = aggregate([start] * 2, model=start, release=mpc.FedAdam(), updates="models").step
    assert not any(tensor.any() for tensor in still.values())
    with pytest.raises(ft.EncodingError, match="change to 'w' holds 9"):
        aggregate(
            [start | vector(91, -50)] * 2, model=start, release=mpc.FedAdam(), updates="models"
        )


@pytest.mark.parametrize("encoding", [ft.Encoding(), ft.Encoding.compact(bound=8, max_weight=2)])
@pytest.mark.parametrize(
    "dtype",
    [torch.float64, torch.float32, torch.bfloat16, torch.half, torch.float8_e5m2, torch.complex64],
    ids=str,
)
def test_any_dtype_and_strides_give_the_mean(dtype, encoding):
    def state():
        return {"w": torch.rand(7, 5).to(dtype).T, "n": torch.randint(9, (3,)), "e": torch.empty(0)}

    start, ends = state(), [state(), state()]
    start["w"] = start["w"] if dtype.is_complex else start["w"].double()  # a master copy
    mean = aggregate(ends, [2, 2], model=start, encoding=encoding).mean
    wide = [end["w"].to(torch.complex128 if dtype.is_complex else torch.float64) for end in ends]
    slack = max(torch.finfo(dtype).eps, 1e-7)
    assert (mean["w"].to(wide[0].dtype) - sum(wide) / 2).abs().max() <= slack
    assert torch.equal(mean["n"], ((ends[0]["n"] + ends[1]["n"]) / 2).round().long())


def test_what_nobody_trained_comes_back_bit_for_bit():
    state = {"w": torch.randn(1000, dtype=torch.float64) * torch.logspace(-30, 30, 1000)}
    assert torch.equal(aggregate([state] * 2, model=state).mean["w"], state["w"])


@pytest.mark.parametrize("encoding", [ft.Encoding(), ft.Encoding.compact(bound=8, max_weight=999)])
def test_rounding_neither_fills_a_zero_nor_turns_a_variance_negative(encoding):
    tiny = torch.logspace(-12, -3, 1000)
    start = {"pruned": torch.rand(1000) + 0.01, "dead": tiny, "faint": torch.rand(1000)}
    end = {"pruned": torch.zeros(1000), "dead": torch.zeros(1000), "faint": tiny}
    mean = aggregate([end] * 3, [997, 3, 500], model=start, encoding=encoding).mean
    assert encoding.BITS == 32 or not mean["pruned"].any()
    assert min(tensor.min() for tensor in mean.values()) >= 0
    torch.testing.assert_close(dict(mean), end, rtol=0, atol=2 * 2 ** -encoding.scale_bits(3) / 500)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e5m2, torch.complex64], ids=str)
def test_a_plain_job_takes_nothing_off_where_the_model_is_not_finite(dtype):
    start, end = vector(torch.inf, torch.nan, 1, dtype=dtype), vector(2, 3, 4, dtype=dtype)
    assert aggregate([end] * 2, model=start).mean["w"].cfloat().tolist() == [2, 3, 4]


def test_a_compact_mean_within_a_step_of_0_is_right_on_average():
    encoding, end = ft.Encoding.compact(bound=8, max_weight=600), {"w": torch.full((9999,), 1.7e-5)}
    start = {"w": 1 + torch.rand(9999)}
    mean = aggregate([end] * 16, [1] * 16, model=start, encoding=encoding).mean["w"]
    assert 2 ** -encoding.scale_bits(16) > 1.7e-5
    assert float(mean.mean()) == pytest.approx(1.7e-5, rel=0.05)


def test_a_plain_job_takes_off_only_what_the_model_has():
    ends = [vector(1, 2) | {"b": torch.ones(2)}, vector(3, 4) | {"b": torch.zeros(2)}]
    mean = aggregate(ends, model=vector(9, 9) | {"b": torch.ones(5), "c": torch.ones(1)}).mean
    assert (mean["w"].tolist(), mean["b"].tolist()) == ([2, 3], [0.5, 0.5])


def test_changes_are_summed_as_they_are_whatever_the_model():
    mean = aggregate(
        [vector(0.5, 0)] * 2, model=vector(9, 9), privacy=FAINT, updates="changes"
    ).mean
    assert mean["w"].tolist() == pytest.approx([0.5, 0], abs=1e-6)


def test_the_roles_never_add_back_another_model():
    live, federation = vector(1, 2), Federation(vector(0, 0), 2)
    job = federation.job
    round_ = job.round(0, model=live)
    funnels = ft.Funnel(round_), ft.Funnel(job.round(0, model=round_.model_hash))
    for client in federation.clients:
        live["w"] += 2
        upload = client.mask(round_, live)
        for funnel in funnels:
            funnel.add(upload)
    near, far = (funnel.close() for funnel in funnels)
    shares = federation.shares(far)
    for total, model in [(near, live), (near, None), (far, round_), (sent(near), vector(1, 2))]:
        assert ft.reconstruct(job, total, shares, model=model).mean["w"].tolist() == [4, 5]
    for model, cause in [
        (live, "trained in place"),
        (None, "model="),
        (funnels[1].round, "model="),
    ]:
        with pytest.raises(ft.ArgumentError, match=cause):
            ft.reconstruct(job, far, shares, model=model)
    with pytest.raises(ft.ArgumentError, match="model="):
        federation.clients[0].mask(funnels[1].round, live)


def test_a_round_is_bound_to_all_its_parts_and_not_to_the_models_form():
    job, model = Federation(vector(0)).job, {"a": torch.ones(2, 3), "b": torch.zeros(1)}
    others = [
        {},
        {"context": b"x"},
        {"config": b"x"},
        {"kind": "evaluation"},
        {"model": model},
        {"model": model | {"a": torch.ones(3, 2)}},
        {"model": model | {"b": torch.zeros(1, dtype=torch.int32)}},
        {"model": model | {"b": torch.ones(1)}},
    ]
    assert len({job.round(0, **each).digest for each in others}) == len(others)
    reordered = {"b": model["b"], "a": torch.ones(3, 2).T}
    assert job.round(0, model=reordered) == job.round(0, model=model)


@pytest.mark.parametrize("terms", [{"privacy": FAINT}, {"release": mpc.FedAdam()}], ids=str)
def test_privacy_and_optimisers_never_guess(terms):
    state = vector(1, 2)
    with pytest.raises(ft.ArgumentError, match='updates="models"'):
        ft.LocalFederation(state, 2, min_clients=2, **terms)
    federation = ft.LocalFederation(state, 2, min_clients=2, updates="models", **terms)
    for model, cause in [
        (None, "model="),
        (vector(1), "has no 'w' of shape"),
        (vector(torch.inf, 1), "an infinity in 'w'"),
        (vector(1, torch.nan), "a NaN"),
    ]:
        with pytest.raises(ft.ArgumentError, match=cause):
            federation.aggregate([], model=model)


def test_newton_takes_changes():
    system = {"gradient": torch.ones(1), "hessian": torch.ones(1, 1)}
    local = ft.LocalFederation(system, 2, min_clients=2, release=mpc.Newton())
    assert sent(local.job).updates == "changes"
    with pytest.raises(ft.ArgumentError, match="leave out updates="):
        ft.LocalFederation(system, 2, min_clients=2, release=mpc.Newton(), updates="models")


def test_a_change_that_does_not_fit_is_named_as_one():
    with pytest.raises(ft.EncodingError, match=r"the round's model minus 'w' holds 7\.0"):
        aggregate([vector(0.25)] * 2, model=vector(7.25), encoding=COMPACT)
