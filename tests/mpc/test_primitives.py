import random
from fractions import Fraction

import numpy as np
import pytest

import falkor_torch as ft
from falkor_torch.mpc import arithmetic, comparison, division
from falkor_torch.mpc.shared import constant
from tests.mpc.integers import on_shares, signed

ANY = 2.0**125 * 1.9  # a bound of 126 bits


@pytest.fixture(params=[2, 3, 5])
def servers(request):
    return request.param


def spread(bits, count=400):
    """Integers of every size below 2^bits and both signs, with the ends of the range."""
    draw = random.Random(bits)
    values = [draw.getrandbits(draw.randint(1, bits)) for _ in range(count)]
    values += [0, 1, *[2**bits - 1] * 20]
    return np.array(values + [-value for value in values], object)


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(
        "falkor_torch.mpc.session._SLICED_BYTES", 2**12
    )  # so that both ways to open are used


def test_lift(servers):
    def program(session, x):
        return arithmetic.lift(session, x.words[:, 0], 0)

    x = spread(62)
    assert np.array_equal(on_shares(program, (x, 0, ANY), servers=servers)[0], x)


def test_products_are_exact(servers):
    x, y = spread(62), spread(62)[::-1]
    for program, right, expected in [
        (arithmetic.multiply, y, x * y),
        (arithmetic.multiply, -7, x * -7),
        (lambda session, a, _: arithmetic.multiply(session, a, a), 0, x * x),
    ]:
        found, _ = on_shares(program, (x, 3, 2.0**59), (right, 3, 2.0**59), servers=servers)
        assert np.array_equal(found, expected)


def test_matrix_products_are_exact(servers):
    x, y = spread(58)[:35].reshape(5, 7), spread(58)[35:56].reshape(7, 3)
    found, scale = on_shares(arithmetic.matmul, (x, 1, 2.0**57), (y, 2, 2.0**56), servers=servers)
    assert np.array_equal(found, x @ y)
    assert scale == 3


@pytest.mark.parametrize("bits", [1, 40, 64, 100, 126])
def test_truncation_never_fails(servers, bits):
    x = spread(126)
    found, _ = on_shares(
        lambda s, a: arithmetic.truncate(s, a, -bits), (x, 0, ANY), servers=servers
    )
    assert all((found == x >> bits) | (found == -(-x >> bits)))


def test_truncation_is_unbiased():
    found, _ = on_shares(lambda s, a: arithmetic.truncate(s, a, 0), ([-3] * 10_000, 2, 1))
    assert found.mean() == pytest.approx(-0.75, abs=0.03)


def test_what_may_have_wrapped_is_refused():
    def program(session, x):
        square = yield from arithmetic.multiply(session, x, x)
        return (yield from arithmetic.truncate(session, square, 0))

    with pytest.raises(ft.ArgumentError, match="needs 129 bits"):
        on_shares(program, ([1], 64, 1))


@pytest.mark.parametrize("bits", [1, 2, 33, 90])
def test_exact_rounding(servers, bits):
    x = spread(125)
    found, _ = on_shares(
        lambda s, a: comparison.round_exactly(s, a, -bits), (x, 0, 2.0**125), servers=servers
    )
    assert np.array_equal(found, (x + 2 ** (bits - 1)) >> bits)


@pytest.mark.parametrize("bits", [1, 7, 64, 127])
def test_signs(servers, bits):
    def program(session, x):
        negative = yield from comparison.is_negative(session, x)
        return x - (yield from comparison.times_bit(session, x, negative)) * 2

    x = spread(bits)
    found, _ = on_shares(program, (x, 0, 0.99 * 2.0**bits), servers=servers)
    assert np.array_equal(found, abs(x))


def test_every_element_of_the_ring_is_inside_or_outside():
    def program(session, x):
        holds = yield from comparison.reveal_all_negative(session, comparison.inside(x, 1000))
        return constant(holds, 0, session.leads)

    for x in [-1000, -999, 0, 999, 1000, 2**127 - 1, 2**127, 2**127 + 999, 2**127 - 1000]:
        assert on_shares(program, ([5, x], 0, 1))[0] == (abs(signed(x)) < 1000)


def positive(bits):
    powers = [2**k + near for k in range(1, bits) for near in (-1, 0, -(2**k // 17))]
    return np.array([x for x in [*spread(bits), *powers] if x > 0], object)


def test_division(servers):
    def program(session, one, x):
        return division.divide(session, one, x, lowest=1, bound=1.01)

    x = positive(62)
    found, scale = on_shares(program, (x * 0 + 1, 0, 1), (x, 0, 0.99 * 2.0**62), servers=servers)
    assert max(abs(Fraction(product, 2**scale) - 1) for product in found * x) < 2**-48


def test_inverse_square_root(servers):
    def program(session, one, x):
        return division.divide_by_root(session, one, x, lowest=2.0**-72, bound=1.01 * 2**36)

    x = positive(84)
    found, scale = on_shares(program, (x * 0 + 1, 0, 1), (x, 72, 4095.9), servers=servers)
    squares = (Fraction(square, 2 ** (2 * scale + 72)) for square in found**2 * x)
    assert max(abs(square - 1) for square in squares) / 2 < 2**-37
