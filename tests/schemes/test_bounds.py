"""The derived sizes, against scipy's distributions."""

import numpy as np
import pytest
from scipy.special import gammaln, logsumexp
from scipy.stats import hypergeom

from falkor_torch.errors import ArgumentError
from falkor_torch.schemes import Setting, bounds
from falkor_torch.schemes.pairwise import Bonawitz
from falkor_torch.schemes.shamir import Shamir

RATES = pytest.mark.parametrize(
    ("clients", "corrupt_rate", "dropout_rate"),
    [(64, 0.05, 0.05), (1000, 0.05, 0.05), (1000, 0.1, 0.02), (10_000, 0.05, 0.3)],
)


def above(count, population, marked, draws):
    return hypergeom.sf(count, population, marked, draws)


@RATES
def test_the_ring_is_private_and_survives(clients, corrupt_rate, dropout_rate):
    setting = Setting(clients, 1, False, corrupt_rate, dropout_rate)
    k, t = bounds.ring_degree(setting)
    cut = above(k // 2 - 1, clients, setting.corrupt + setting.dropouts, k // 2)
    assert clients * (above(t - 1, clients - 1, setting.corrupt, k) + cut) < 2**-40
    assert clients * above(k - t, clients - 1, setting.dropouts, k) < 2**-30


@pytest.mark.parametrize(
    ("clients", "dropout_rate", "by_looser_bounds"),
    [(1000, 0.05, 34), (10_000, 0.05, 40), (10_000, 0.3, 94)],
)
def test_the_ring_is_no_denser_than_it_must_be(clients, dropout_rate, by_looser_bounds):
    holders, _ = bounds.ring_degree(Setting(clients, 1, dropout_rate=dropout_rate))
    assert by_looser_bounds - 2 <= holders <= by_looser_bounds


@RATES
def test_the_chosen_graph_is_private_and_survives(clients, corrupt_rate, dropout_rate):
    setting = Setting(clients, 1, True, corrupt_rate, dropout_rate)
    k, t = bounds.chosen_degree(setting)
    both_secrets = clients * above(2 * t - k - 1, clients - 1, setting.corrupt, k)
    honest = clients - setting.corrupt
    sizes = np.unique(np.geomspace(1, honest // 2, 100).astype(int))
    sets = gammaln(honest + 1) - gammaln(sizes + 1) - gammaln(honest - sizes + 1)
    closed = sets + sizes * hypergeom.logsf(t - 1, clients - 1, sizes - 1 + setting.corrupt, k)
    assert both_secrets + np.exp(logsumexp(closed)) < 2**-40
    assert clients * above(k - t, clients - 1, setting.dropouts, k) < 2**-30


@RATES
@pytest.mark.parametrize(("active", "leak"), [(False, 2**-40), (True, 2**-128)])
def test_no_half_of_a_group_can_be_emptied(clients, corrupt_rate, dropout_rate, active, leak):
    setting = Setting(clients, 1, active, corrupt_rate, dropout_rate)
    number, corrupt, dropouts = bounds.group_halves(setting)
    size = 2 * -(-clients // number)
    assert number % 2 == 0
    assert corrupt + dropouts < clients // number
    assert number * above(corrupt, clients, setting.corrupt, size) < leak
    assert number * above(dropouts, clients, setting.dropouts, size) < 2**-30


@pytest.mark.parametrize(("active", "threshold"), [(False, 51), (True, 67)])
def test_the_threshold_of_the_complete_graph(active, threshold):
    assert Bonawitz(Setting(100, 1, active, 0.33, 0.33)).sharing.needed == threshold


def test_packing_takes_what_privacy_and_dropouts_leave():
    sharing = Shamir(Setting(100, 1000, False, 0.2, 0.1)).sharing
    assert (sharing.privacy, sharing.packing) == (20, 70)


@pytest.mark.parametrize("protocol", [Bonawitz, Shamir])
def test_rates_that_leave_no_quorum_are_refused(protocol):
    with pytest.raises(ArgumentError, match="lower corrupt_rate or dropout_rate"):
        protocol(Setting(100, 1, True, 0.34, 0.33))
