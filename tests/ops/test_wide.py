import random

import numpy as np
import pytest
import torch

import falkor_torch as ft
from falkor_torch.ops import wide
from tests.mpc.integers import RING, signed, to_integers, to_wide

EDGES = [0, 1, 2**63, 2**64 - 1, 2**64, 2**127, RING - 1]


def integers(*shape):
    draw = random.Random(str(shape))
    values = [draw.choice([*EDGES, *[draw.randrange(RING)] * 7]) for _ in range(np.prod(shape))]
    return np.array(values, object).reshape(shape)


@pytest.mark.parametrize("n", [0, 1, 257, 20_000])
def test_sums_of_terms(n, threads):
    a, b, c = integers(3, n)
    x, y, z, k = to_wide(a), to_wide(b), to_wide(c), 3**80
    terms = [(5,), (1, x), (-1, y), (k, z), (1, x, y), (-1, z, z), (-k, to_wide(k), y), (-k,)]
    expected = 5 + a - b + k * c + a * b - c * c - k * k * b - k
    assert np.array_equal(to_integers(wide.sum_terms(terms, (n,))), signed(expected))


@pytest.mark.parametrize("bits", [0, 1, 63, 64, 65, 127])
def test_shifts(bits):
    a = integers(100)
    assert np.array_equal(to_integers(wide.shift_right(to_wide(a), bits)), signed(a >> bits))


@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 4, 5), (2, 0, 2), (60, 51, 47)])
def test_matrix_products(sizes, threads):
    a, b = integers(*sizes[:2]), integers(*sizes[1:])
    assert np.array_equal(to_integers(wide.matmul(to_wide(a), to_wide(b))), signed(a @ b))


@pytest.mark.parametrize("n", [1, 64, 65, 300])
@pytest.mark.parametrize(("first", "end"), [(0, 128), (5, 6), (60, 127)])
def test_planes(n, first, end):
    a = integers(n)
    for bit, plane in zip(range(first, end), wide.planes(to_wide(a), first, end), strict=True):
        assert np.array_equal(to_integers(wide.from_plane(plane, (n,))), (a >> bit) & 1)


def test_floats():
    a = signed([*integers(50), -5, -(2**63) - 1])
    assert wide.to_float(to_wide(a[abs(a) < 2**126])).tolist() == pytest.approx(
        [float(x) for x in a[abs(a) < 2**126]], rel=1e-15
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda x: wide.sum_terms([(1, x)], (5,)),
        lambda x: wide.sum_terms([(1, x, x, x)], (4,)),
        lambda x: wide.shift_right(x, 128),
        lambda x: wide.shift_right(x.int(), 1),
        lambda x: wide.shift_right(x[::2], 1),
        lambda x: wide.matmul(x[None], x[None]),
        lambda x: wide.planes(x, 0, 129),
        lambda x: wide.from_plane(x, (3,)),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(ft.ArgumentError):
        call(torch.zeros(4, 2, dtype=torch.int64))
