"""Whole rounds give the right mean, also for the inputs that break other tools."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import falkor_torch as ft
from tests import oracle
from tests.aggregation.federation import Federation, aggregate, sent, vector, weightless_uploads
from tests.inputs import every_dtype, every_memory_format


def test_a_trained_resnet18_loads_strictly():
    model = pytest.importorskip("torchvision").models.resnet18()
    first = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    first["bn1.running_var"][0] = 5739
    first["bn1.num_batches_tracked"] += 375_272
    second = model.to(memory_format=torch.channels_last).state_dict()
    mean = aggregate([first, second], [45_000, 15_000]).mean
    for name, tensor in mean.items():
        exact = (0.75 * first[name].double() + 0.25 * second[name].double()).to(tensor.dtype)
        torch.testing.assert_close(tensor, exact, rtol=2**-23, atol=2**-25)
    model.load_state_dict(mean, strict=True)
    assert model.bn1.running_var[0] == 4304.5
    assert model.bn1.num_batches_tracked == 281_454


def test_module_versions_reach_load_state_dict():
    model = pytest.importorskip("torchvision").models.mnasnet0_5(num_classes=2)
    state = model.state_dict()
    model.load_state_dict(state, assign=True)
    federation = Federation(state, 2)
    federation.job = sent(federation.job)
    mean = federation.open(federation.total(federation.uploads())).mean
    assert mean._metadata == model.state_dict()._metadata
    model.load_state_dict(mean)


@pytest.mark.parametrize(
    ("update", "clients", "weight"),
    [
        (vector(0.5, 1, -2), 10, 60_000),
        (vector(0.5, 20, -100), 3, 1),
        (vector(0.5, 1, dtype=torch.float16), 3, 60_000),
        (vector(0.5, -3e4, dtype=torch.bfloat16), 3, 7),
        (vector(2**24 + 1, -(2**55) - 1, dtype=torch.int64), 3, 7),
    ],
)
def test_equal_updates_come_back_exactly(update, clients, weight):
    result = aggregate([update] * clients, [weight] * clients)
    torch.testing.assert_close(result.mean, update, rtol=0, atol=0)
    assert (result.weight, result.clients) == (clients * weight, clients)


def test_counters_stay_0d_integers():
    mean = aggregate([{"n": torch.tensor(10)}, {"n": torch.tensor(20)}]).mean
    torch.testing.assert_close(mean, {"n": torch.tensor(15)})


def test_integers_round_to_nearest_with_ties_to_even():
    low, high = (vector(*v, dtype=torch.int8) for v in ([0, 1, -1, -2, 127], [1, 2, 0, -1, 127]))
    assert aggregate([low, high]).mean["w"].tolist() == [0, 2, 0, -2, 127]
    assert aggregate([low, high], [1, 2]).mean["w"].tolist() == [1, 2, 0, -1, 127]


def test_a_small_value_survives():
    assert abs(aggregate([vector(1e-4)] * 2).mean["w"].item() - 1e-4) < 3e-8


def test_a_client_of_weight_0_abstains_and_hides_nobody():
    updates = [vector(9, float("nan")), vector(0.25, -3), vector(0.75, -1)]
    result = aggregate(updates, [0, 5, 5])
    assert (result.clients, result.mean["w"].tolist()) == (2, [0.5, -2])
    with pytest.raises(ft.ProtocolError, match="1 clients, but the job has min_clients 2"):
        aggregate(updates, [0, 0, 5])


def test_clients_that_all_send_a_weight_of_0_get_no_mean():
    with weightless_uploads(), pytest.raises(ft.ProtocolError, match="weight of 0"):
        aggregate([vector(1), vector(2)])


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), float("-inf")])
def test_one_diverged_client_raises_and_the_others_mean_stands(federation, bad):
    with pytest.raises(ft.EncodingError, match=f"'w' holds {bad}"):
        federation.clients[3].mask(federation.job.round(0), vector(1, bad, 2))
    uploads = federation.uploads(0, [vector(1, 2, 3), vector(3, 4, 5)])
    assert federation.open(federation.total(uploads)).mean["w"].tolist() == [2, 3, 4]


def test_every_dtype_in_any_key_order(threads):
    updates = [every_dtype(), dict(reversed(every_dtype().items())), every_dtype()]
    mean = aggregate(updates, [3, 1, 600]).mean
    assert list(mean) == list(updates[0])
    oracle.assert_is_mean(mean, updates, [3, 1, 600])


def test_every_memory_format(threads):
    updates = [every_memory_format(), every_memory_format()]
    before = {name: tensor.clone() for name, tensor in updates[0].items()}
    mean = aggregate(updates, [2, 5]).mean
    oracle.assert_is_mean(mean, updates, [2, 5])
    assert not any(tensor.requires_grad for tensor in mean.values())
    torch.testing.assert_close(updates[0], before, rtol=0, atol=0)


def test_the_largest_values_that_fit_do_not_overflow():
    most = (2**62 - 1) // 3
    update = {"i": torch.tensor([most, -most]), "f": torch.tensor([2**38 // 3]).double()}
    torch.testing.assert_close(aggregate([update] * 3).mean, update, rtol=2**-52, atol=0)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
def test_torch_modes_change_nothing(mode):
    update = {"w": torch.ones(2, 3).t(), "h": torch.ones(2).half()}
    with mode():
        mean = aggregate([update] * 2).mean
    torch.testing.assert_close(mean, update)


@settings(max_examples=40)
@given(data=st.data(), servers=st.integers(2, 6), bits=st.integers(0, 30))
def test_any_servers_dropouts_and_weights(data, servers, bits):
    values = st.lists(st.floats(-1e4, 1e4), min_size=3, max_size=3)
    online = data.draw(st.lists(st.integers(0, 5), min_size=2, unique=True))
    updates = [vector(*data.draw(values), dtype=torch.float64) for _ in online]
    weights = [data.draw(st.integers(1, 60_000)) for _ in online]
    federation = Federation(updates[0], 6, servers, encoding=ft.Encoding(bits))
    federation.clients = [federation.clients[i] for i in online]
    result = federation.open(federation.total(federation.uploads(0, updates, weights)))
    oracle.assert_is_mean(result.mean, updates, weights, bits)
    assert (result.weight, result.clients) == (sum(weights), len(online))


def test_a_large_transposed_matrix():
    update = {"w": torch.randint(-99, 99, (701, 403)).float().T}
    assert torch.equal(aggregate([update, update]).mean["w"], update["w"])
