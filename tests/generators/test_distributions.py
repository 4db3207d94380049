"""Each distribution against scipy's, with fixed seeds."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats

N = 200_000
ALPHA = 1e-4
WIDE = [torch.float32, torch.float64]


def assert_continuous(sample, distribution):
    assert stats.kstest(sample.double().flatten(), distribution.cdf).pvalue > ALPHA


def assert_discrete(sample, distribution):
    sample = sample.double().flatten().numpy()
    assert (sample == np.floor(sample)).all()
    edges = np.unique(distribution.ppf([1e-4, *np.linspace(0.01, 0.99, 60), 1 - 1e-4]))
    expected = np.diff([0, *distribution.cdf(edges), 1]) * len(sample)
    observed = np.bincount(np.searchsorted(edges, sample), minlength=len(expected))
    assert not observed[expected == 0].any()
    assert stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > ALPHA


def assert_frequencies(outcomes, probabilities):
    counts = Counter(outcomes)
    assert set(counts) == set(probabilities)
    expected = [probabilities[outcome] * counts.total() for outcome in counts]
    assert stats.chisquare(list(counts.values()), expected).pvalue > ALPHA


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize(
    ("op", "arguments", "distribution"),
    [
        ("uniform_", (-3, 5), stats.uniform(-3, 8)),
        ("normal_", (2, 3), stats.norm(2, 3)),
        ("log_normal_", (1, 0.5), stats.lognorm(0.5, scale=np.e)),
        ("cauchy_", (1, 2), stats.cauchy(1, 2)),
        ("exponential_", (4,), stats.expon(scale=0.25)),
    ],
)
def test_continuous(g, dtype, op, arguments, distribution):
    sample = getattr(torch.empty(N, dtype=dtype), op)(*arguments, generator=g)
    assert_continuous(sample, distribution)
    ranks = distribution.cdf(sample) - 0.5
    for lag, power in itertools.product((1, 2, 8, 16), (1, 2)):
        assert abs(np.corrcoef(ranks[lag:] ** power, ranks[:-lag] ** power)[0, 1]) < 5 / N**0.5


def test_normal_tails_and_moments(g):
    sample = torch.randn(30_000_000, generator=g)
    for sigmas in (3, 4, 5):
        beyond = int((sample.abs() > sigmas).sum())
        assert stats.binomtest(beyond, len(sample), 2 * stats.norm.sf(sigmas)).pvalue > ALPHA
    assert abs(sample.double().var() - 1) < 4 * (2 / len(sample)) ** 0.5


def test_normal_in_its_other_forms(g):
    mean, std = torch.randn(N) * 10, torch.rand(N) + 0.5
    assert_continuous((torch.normal(mean, std, generator=g) - mean) / std, stats.norm())
    assert_continuous(torch.normal(mean, 2.0, generator=g) - mean, stats.norm(0, 2))
    assert_continuous((torch.normal(3.0, std, generator=g) - 3) / std, stats.norm())
    assert_continuous(torch.normal(3, 2, (N,), generator=g), stats.norm(3, 2))
    complex_normal = torch.randn(N, dtype=torch.complex64, generator=g)
    assert_continuous(torch.view_as_real(complex_normal), stats.norm(0, 0.5**0.5))
    out = mean.clone()
    assert_continuous(torch.normal(out, 1.0, generator=g, out=out) - mean, stats.norm())


@pytest.mark.parametrize("size", [2, 7, 256, 65_535, 65_537, 2**32 - 1, 2**32 + 1, 2**40, 10**15])
def test_integers(g, size):
    sample = torch.randint(-5, size - 5, (N,), generator=g) + 5
    assert 0 <= sample.min() <= sample.max() < size
    assert_discrete(sample, stats.randint(0, size))
    if size > 1000:  # neighbours share a block of keystream
        assert_discrete((sample[::2] + sample[1::2]) % size % 4, stats.randint(0, 4))


def test_a_range_that_biases_the_remainder_method(g):
    sample = torch.empty(N, dtype=torch.int64).random_(0, 3 * 2**61, generator=g)
    assert stats.binomtest(int((sample < 2**62).sum()), N, 2 / 3).pvalue > ALPHA


@pytest.mark.parametrize("p", [1e-9, 0.01, 0.5, 0.99])
def test_geometric(g, p):
    assert_discrete(torch.empty(N, dtype=torch.int64).geometric_(p, generator=g), stats.geom(p))


@pytest.mark.parametrize("p", [0, 1e-3, 0.3, 1])
def test_bernoulli(g, p):
    each = torch.full((N,), p, dtype=torch.float64)
    for sample in (torch.empty(N).bernoulli_(p, generator=g), each.bernoulli(generator=g)):
        assert set(sample.tolist()) <= {0, 1}
        assert stats.binomtest(int(sample.sum()), N, p).pvalue > ALPHA


@pytest.mark.parametrize("rate", [0.01, 1, 9.99, 10, 14, 37.5, 1e3, 1e9])
def test_poisson(g, rate):
    assert_discrete(
        torch.poisson(torch.full((N,), rate, dtype=torch.float64), g), stats.poisson(rate)
    )


@pytest.mark.parametrize(
    ("n", "p"),
    [(1, 0.5), (19, 0.5), (20, 0.5), (50, 0.3), (100, 0.95), (1e4, 0.7), (1e9, 5e-9), (1e9, 0.2)],
)
def test_binomial(g, n, p):
    counts = torch.full((N,), n, dtype=torch.float64)
    assert_discrete(torch.binomial(counts, counts.new_tensor(p), g), stats.binom(int(n), p))


def test_huge_parameters_lose_no_precision(g):
    huge = torch.full((N,), 1e16, dtype=torch.float64)
    for sample in (
        torch.poisson(huge, g),
        torch._standard_gamma(huge, g),
        torch.binomial(huge * 1e6, huge.new_tensor(1e-6), g),
    ):
        assert_continuous((sample - 1e16) / 1e8, stats.norm())


@pytest.mark.parametrize("shape", [0.02, 0.5, 1, 1.001, 3, 1e3, 1e6])
def test_gamma(g, shape):
    sample = torch._standard_gamma(torch.full((N,), shape, dtype=torch.float64), g)
    assert_continuous(sample, stats.gamma(shape))


def test_dirichlet(g):
    concentration = torch.tensor([0.5, 1, 4.0])
    sample = torch._sample_dirichlet(concentration.expand(N, 3), g)
    torch.testing.assert_close(sample.sum(1), torch.ones(N))
    for column, own in zip(sample.t(), concentration.tolist(), strict=True):
        assert_continuous(column, stats.beta(own, 5.5 - own))


def test_a_dirichlet_of_tiny_concentrations_picks_one_corner(g):
    sample = torch._sample_dirichlet(torch.tensor([1e-20, 3e-20]).expand(N, 2), g)
    assert 0 < sample.min() <= sample.max() < 1
    assert stats.binomtest(int((sample[:, 0] > 0.99).sum()), N, 0.25).pvalue > ALPHA


def test_permutations(g):
    orders = [tuple(torch.randperm(4, generator=g).tolist()) for _ in range(24_000)]
    assert_frequencies(orders, dict.fromkeys(itertools.permutations(range(4)), 1 / 24))
    long = torch.randperm(N, generator=g)
    assert torch.equal(long.sort().values, torch.arange(N))
    assert stats.spearmanr(long, np.arange(N)).pvalue > ALPHA


def test_multinomial(g):
    weights, p = torch.tensor([0, 1, 0, 2, 5.0, 0]), {1: 1 / 8, 3: 2 / 8, 4: 5 / 8}
    assert_frequencies(torch.multinomial(weights, N, True, generator=g).tolist(), p)
    rows = weights.expand(N, 6)
    assert_frequencies(torch.multinomial(rows * 1e-40, 1, generator=g).flatten().tolist(), p)
    pairs = map(tuple, torch.multinomial(rows, 2, generator=g).tolist())
    assert_frequencies(
        pairs, {(a, b): p[a] * p[b] / (1 - p[a]) for a, b in itertools.permutations(p, 2)}
    )


def test_rrelu_and_its_gradient(g):
    x = torch.tensor([-2.0, 3.0]).repeat(N).requires_grad_()
    y = torch.rrelu(x, 0.1, 0.4, True, generator=g)
    y.sum().backward()
    assert_continuous(y[::2].detach() / -2, stats.uniform(0.1, 0.3))
    assert (y[1::2] == 3).all()
    torch.testing.assert_close(x.grad, y / x)
    torch.testing.assert_close(torch.rrelu(x, 0.1, 0.4, generator=g), torch.rrelu(x, 0.1, 0.4))
