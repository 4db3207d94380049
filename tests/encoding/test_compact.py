import math
import pickle

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

import falkor_torch as ft
from tests import oracle
from tests.aggregation.federation import Federation, aggregate, sent, vector
from tests.inputs import every_dtype, every_memory_format

compact = ft.Encoding.compact
SERVERS = [ft.Identity.generate().public for _ in range(2)]


def test_an_upload_is_the_size_of_the_float32_model():
    model = torchvision.models.resnet18().state_dict()
    job = ft.Job(model, SERVERS, min_clients=2, encoding=compact(bound=8, max_weight=600))
    upload = ft.Client(job).mask(job.round(0), model, 600)
    plain = sum(tensor.nbytes for tensor in model.values())
    assert plain < sum(map(len, upload.to_buffers())) < 1.0001 * plain


def test_every_dtype_and_memory_format():
    encoding = compact(bound=8, max_weight=3)
    updates = [{**every_dtype(), **every_memory_format()} for _ in range(3)]
    for update in updates:
        update["strided doubles"] = torch.randn(3, 5).double().t()
        update["odd and long"] = torch.randn(4099)
    result = aggregate(updates, [1, 2, 3], encoding=encoding)
    assert result.weight == 6
    oracle.assert_is_mean(result.mean, updates, [1, 2, 3], encoding.scale_bits(3))


def test_integers_are_exact_and_beyond_the_bound():
    updates = [vector(375_272, 2**40 + n, dtype=torch.int64) for n in (0, 2)]
    mean = aggregate(updates, encoding=compact(bound=1, max_weight=1)).mean
    assert mean["w"].tolist() == [375_272, 2**40 + 1]


def test_changes_far_below_a_step_survive_on_average():
    encoding, n = compact(bound=1000, max_weight=1000), 400_000
    step = 2.0 ** -encoding.scale_bits(2)
    update = {"w": torch.tensor([0.01, -0.3]).repeat(n, 1) * step}
    federation = ft.LocalFederation(update, 2, min_clients=2, encoding=encoding)
    first, second = (
        federation.aggregate((i, update, 1) for i in range(2)).mean["w"].double() / step
        for _ in range(2)
    )
    assert first.mean(0).tolist() == pytest.approx([0.01, -0.3], abs=0.004)
    # The variance of two clients' coins, and no likeness between lanes, words or rounds.
    assert first.var(0).tolist() == pytest.approx([0.01 * 0.99 / 2, 0.3 * 0.7 / 2], rel=0.08)
    columns = torch.stack([first[:, 0], first[:, 1], first[:, 1].roll(1), second[:, 1]])
    assert (columns.corrcoef() - torch.eye(4)).abs().max() < 0.012


@given(st.floats(1e-20, 1e4), st.integers(1, 2**38), st.integers(2, 5))
def test_a_full_cohort_at_the_bound_does_not_overflow(bound, weight, clients):
    update = vector(*(bound * s for s in (1, 1, -1, -1, 1, -1, -1, 1, -1)), dtype=torch.float64)
    encoding = compact(bound=bound, max_weight=weight)
    mean = aggregate([update] * clients, [weight] * clients, encoding=encoding).mean
    torch.testing.assert_close(mean["w"], update["w"], rtol=clients * 2**-29, atol=0)


@given(st.floats(1e-20, 256), st.integers(1, 2**38), st.integers(2, 2**21))
def test_the_scale_is_the_largest_that_fits(bound, weight, clients):
    bits = compact(bound=bound, max_weight=weight).scale_bits(clients)
    assert 2**30 * 0.99 < math.ceil(bound * weight * 2.0**bits) * clients < 2**31


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_value_clamped_to_the_bound_fits(dtype):
    update = {"w": torch.tensor([5, -5], dtype=dtype).clamp(-0.3, 0.3)}
    mean = aggregate([update] * 2, encoding=compact(bound=0.3, max_weight=1)).mean
    assert torch.equal(mean["w"], update["w"])


@pytest.mark.parametrize(
    ("value", "weight", "message"),
    [
        (-8.5, 1, r"'w' holds -8.5, beyond the job's bound of ±8; send smaller"),
        (math.nan, 1, "'w' holds nan"),
        (math.inf, 1, "'w' holds inf"),
        (0, 601, "weight 601 is above the job's max_weight of 600"),
    ],
)
def test_nothing_is_clipped(value, weight, message):
    federation = Federation(vector(0, 0, 0), encoding=compact(bound=8, max_weight=600))
    with pytest.raises(ft.EncodingError, match=message):
        federation.uploads(0, [vector(0, 0, value)], [weight])


def test_a_flipped_bit_is_found():
    federation = Federation(vector(1, 2), encoding=compact(bound=8, max_weight=1))
    total = federation.total(federation.uploads())
    total.words[0] ^= 1 << 40
    with pytest.raises(ft.IntegrityError):
        federation.open(total)


@pytest.mark.parametrize("bad", [0, -1, math.nan, math.inf, 10**400, "8", None])
@pytest.mark.parametrize("name", ["bound", "max_weight"])
def test_bad_bounds(name, bad):
    with pytest.raises(ft.ArgumentError, match=f"{name} must be"):
        compact(**{"bound": 8, "max_weight": 1, name: bad})


@pytest.mark.parametrize(
    ("bound", "clients", "cure"),
    [(1, 2**24, "max_clients,"), (1, 2**31 - 1, "max_clients,"), (1e9, 10, "max_clients or the")],
)
def test_a_useless_scale_is_refused(bound, clients, cure):
    encoding = compact(bound=bound, max_weight=1)
    with pytest.raises(ft.ArgumentError, match=f"steps of .*; lower {cure}"):
        ft.LocalFederation(vector(0), clients, min_clients=2, encoding=encoding)


def test_it_travels_with_the_job():
    encoding = compact(bound=0.1, max_weight=7)
    job = ft.Job(vector(0), SERVERS, min_clients=2, encoding=encoding)
    assert sent(job).encoding == pickle.loads(pickle.dumps(encoding)) == encoding != ft.Encoding()
    assert repr(encoding) == "Encoding.compact(bound=0.1, max_weight=7)"
    damaged = job.to_bytes().replace(torch.tensor(0.1, dtype=float).numpy().tobytes(), b"\xff" * 8)
    with pytest.raises(ft.ProtocolError, match="bound must be from"):
        ft.Job.from_bytes(damaged)


def test_a_mean_that_would_be_mostly_rounding_is_refused():
    encoding = ft.Encoding.compact(bound=10, max_weight=100_000)
    with pytest.raises(ft.ProtocolError, match="nearer the job's max_weight"):
        aggregate([vector(0.05)] * 3, encoding=encoding, max_clients=1000)
