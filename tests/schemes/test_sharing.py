import flint
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from falkor_torch.errors import ArgumentError, ProtocolError
from falkor_torch.lattice import PRIME
from falkor_torch.ops import field as native
from falkor_torch.schemes import field
from falkor_torch.schemes.sharing import Sharing, residues_as_seeds, seeds_as_residues, stack


@pytest.mark.parametrize(("terms", "columns"), [(0, 3), (1, 1), (7, 9), (301, 300), (2, 70_001)])
def test_combine_agrees_with_big_integers(terms, columns, rng, threads):
    words = rng.integers(0, 2**64, (terms, columns), dtype="uint64")
    words[:, 0] = 2**64 - 1
    for weights in ([-1] * terms, rng.integers(0, PRIME, terms).tolist()):
        found = field.combine(weights, torch.from_numpy(words.view("int64")))
        assert found.tolist() == [
            sum(map(int.__mul__, weights, column)) % PRIME for column in words.T.tolist()
        ]


@pytest.mark.parametrize("degree", [0, 1, 5, 40])
def test_interpolate_agrees_with_flint(degree, rng):
    curve = flint.nmod_poly(rng.integers(0, PRIME, degree + 1).tolist(), PRIME)
    known = (rng.permutation(1000)[: degree + 1] - 500).tolist()
    wanted = [0, -1, known[0], 10**6]
    values = torch.tensor([[int(curve(x % PRIME))] for x in known])
    found = field.interpolate(known, values, wanted)
    assert found.view(-1).tolist() == [int(curve(x % PRIME)) for x in wanted]


def test_the_ops_check_their_arguments():
    square = torch.zeros(2, 2, dtype=torch.int64)
    with pytest.raises(ArgumentError, match="shape"):
        native.combine(PRIME, square, square, square[:1])
    with pytest.raises(ArgumentError, match="shape"):
        native.lagrange(PRIME, square, square[0], square)
    with pytest.raises(ArgumentError, match="prime"):
        native.combine(7, square, square, square)


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 30), st.randoms())
def test_any_needed_shares_give_the_secret_and_fewer_do_not(privacy, packing, length, chance):
    sharing, secret = Sharing(privacy, packing), field.uniform(1, length)[0]
    shares = list(sharing.split(secret, chance.sample(range(40), 12)).items())
    chance.shuffle(shares)
    assert torch.equal(sharing.join(dict(shares), length), secret)
    assert torch.equal(sharing.join(dict(shares[: sharing.needed]), length), secret)
    with pytest.raises(ProtocolError, match="too many of its holders"):
        sharing.join(dict(shares[: sharing.needed - 1]), length)


@pytest.mark.parametrize("holders", [(0, 1, 2), (7, 8, 9), (0, 4, 9)])
def test_as_many_shares_as_the_privacy_are_independent_of_the_secret(holders):
    shares = Sharing(privacy=3, packing=4).split(torch.zeros(4000, dtype=torch.int64), range(10))
    rows = stack([shares[holder] for holder in holders], 1000)
    assert flint.nmod_mat(rows[:, :8].tolist(), PRIME).rank() == 3
    assert (rows.double() / PRIME).mean(1).sub(0.5).abs().max() < 0.06


@given(st.lists(st.binary(min_size=32, max_size=32), min_size=1, max_size=3))
def test_seeds_fit_in_residues(seeds):
    residues = seeds_as_residues(*seeds)
    assert 0 <= residues.min() <= residues.max() < PRIME
    assert residues_as_seeds(residues) == seeds


def test_random_residues_are_no_seed():
    with pytest.raises(ProtocolError, match="no seed"):
        residues_as_seeds(field.uniform(1, 5)[0])
