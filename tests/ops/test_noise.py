import hashlib

import numpy as np
import pytest
import torch
from scipy import stats

import falkor_torch as ft
from falkor_torch.ops.noise import discrete_gaussian

KEY = bytes(range(32))


@pytest.mark.parametrize("sigma", [1, 2, 7])
def test_every_integer_has_its_exact_probability(sigma):
    drawn, edge = discrete_gaussian(KEY, sigma, 2_000_000).numpy(), 4 * sigma
    integers = np.arange(-40 * sigma, 40 * sigma + 1)
    masses = np.bincount(integers.clip(-edge, edge) + edge, np.exp(-((integers / sigma) ** 2) / 2))
    counts = np.bincount(drawn.clip(-edge, edge) + edge)
    assert stats.chisquare(counts, masses / masses.sum() * len(drawn)).pvalue > 1e-3


@pytest.mark.parametrize("sigma", [2**24 + 3, 3 * 2**56, 2**58])
def test_wide_noise_is_normal_down_to_its_lowest_bits(sigma):
    drawn = discrete_gaussian(KEY, sigma, 300_000).numpy()
    assert stats.kstest(drawn / sigma, "norm").pvalue > 1e-3
    assert stats.chisquare(np.bincount(drawn % 256)).pvalue > 1e-3
    assert abs(np.corrcoef(drawn[:-4096], drawn[4096:])[0, 1]) < 0.01


def test_it_agrees_with_opendp():
    import opendp.prelude as dp

    dp.enable_features("contrib")
    noisy = dp.m.make_gaussian(dp.vector_domain(dp.atom_domain(T=int)), dp.l2_distance(T=int), 3.0)
    theirs, ours = np.array(noisy([0] * 10_000)), discrete_gaussian(KEY, 3, 100_000).numpy()
    table = [np.bincount(drawn.clip(-8, 8) + 8) for drawn in (theirs, ours)]
    assert stats.chi2_contingency(table).pvalue > 1e-7  # OpenDP takes no seed


def test_the_noise_of_a_key_never_changes(threads):
    drawn = discrete_gaussian(KEY, 2**24, 20_000)
    assert hashlib.sha256(drawn.numpy().tobytes()).hexdigest()[:16] == "355970528f70613c"
    assert torch.equal(discrete_gaussian(KEY, 2**24, 5000), drawn[:5000])
    assert not torch.equal(discrete_gaussian(bytes(32), 2**24, 5000), drawn[:5000])


@pytest.mark.parametrize("arguments", [(KEY, 0, 1), (KEY, 2**58 + 1, 1), (KEY[:16], 1, 1)])
def test_bad_arguments(arguments):
    with pytest.raises(ft.ArgumentError):
        discrete_gaussian(*arguments)
