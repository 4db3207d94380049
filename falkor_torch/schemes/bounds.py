"""The smallest graphs and groups that are safe at a setting's rates.

Each function returns `None` where only a complete graph will do.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from falkor_torch.schemes.setting import Setting

LEAK = 2.0**-40  # the chance that privacy fails
GROUND_LEAK = 2.0**-128  # the same for one draw, where a server can try draw after draw
FAILURE = 2.0**-30  # the chance of an abort with no more dropouts than stated


class Degree(NamedTuple):
    """How many neighbours hold a client's shares, and how many of those give its secret."""

    holders: int
    threshold: int


class Halves(NamedTuple):
    """How many halves of groups there are, and the most that one group loses to each cause."""

    number: int
    corrupt: int
    dropouts: int


def ring_degree(setting: Setting) -> Degree | None:
    """Size Bell et al.'s ring, whose order an honest server draws.

    No client may have a threshold of corrupt neighbours or lack one of survivors, and no stretch
    of half the degree may be all corrupt or gone, which could cut the ring.
    """
    clients, bad = setting.clients, setting.corrupt + setting.dropouts
    for holders in _sizes(clients - 1):
        threshold = holders - _most(clients - 1, setting.dropouts, holders, FAILURE / clients)
        if threshold >= 2:
            exposed = _log_tails(clients - 1, setting.corrupt, holders)[threshold].exp()
            cut = _log_tails(clients, bad, holders // 2)[holders // 2].exp()
            if clients * float(exposed + cut) < LEAK:
                return Degree(holders, threshold)
    return None


def chosen_degree(setting: Setting) -> Degree | None:
    """Size the graph in which each client picks its own holders.

    No client's holders may be able to give both of its secrets. And no set of up to half of the
    honest clients may be closed, which is what a server needs to unmask their sum alone.
    """
    clients = setting.clients
    for holders in _sizes(clients - 1):
        threshold = holders - _most(clients - 1, setting.dropouts, holders, FAILURE / clients)
        corrupt = _most(clients - 1, setting.corrupt, holders, LEAK / 2 / clients)
        degree = Degree(holders, threshold)
        if 2 * threshold > holders + corrupt and _closed_set_chance(setting, degree) < LEAK / 2:
            return degree
    return None


def group_halves(setting: Setting) -> Halves | None:
    """Size a ring of groups, in which each shares half of its members with the next.

    Corrupt members and dropouts together must be too few to empty a half. Then honest clients
    link all groups, and only the sum over all of them means anything.
    """
    clients, leak = setting.clients, GROUND_LEAK if setting.active_server else LEAK
    for size in _sizes(clients // 2 + 1):
        number = clients // size * 2
        largest = 2 * math.ceil(clients / number)
        corrupt = max(1, _most(clients, setting.corrupt, largest, leak / number))
        dropouts = _most(clients, setting.dropouts, largest, FAILURE / number)
        if corrupt + dropouts < clients // number:
            return Halves(number, corrupt, dropouts)
    return None


def _sizes(limit: int) -> Iterator[int]:
    size = 2
    while size < limit:
        yield size
        size += 2 if size < 256 else size // 16 * 2


def _closed_set_chance(setting: Setting, degree: Degree) -> float:
    """Bound the chance of a set whose members each have a threshold of holders in it or corrupt."""
    honest = setting.clients - setting.corrupt
    chance, low = 0.0, 1
    while low <= honest // 2:
        # There are at most (e honest / s)^s sets of size s. Sizes are bounded a band at a time.
        high = min(low + low // 16, honest // 2)
        tails = _log_tails(setting.clients - 1, high - 1 + setting.corrupt, degree.holders)
        per_member = 1 + math.log(honest / low) + float(tails[degree.threshold])
        if per_member >= 0:
            return 1.0
        chance += (high - low + 1) * math.exp(low * per_member)
        low = high + 1
    return chance


def _most(population: int, marked: int, draws: int, chance: float) -> int:
    """Return how many marked ones the draws hold at most, but for that chance."""
    return int((_log_tails(population, marked, draws) >= math.log(chance)).sum()) - 1


def _log_tails(population: int, marked: int, draws: int) -> Tensor:
    """Return log P[X >= t] for t from 0 to `draws`, where X is hypergeometric."""
    hits = torch.arange(draws + 1, dtype=torch.float64)
    ways = _log_choose(marked, hits) + _log_choose(population - marked, draws - hits)
    tails = ways.flip(0).logcumsumexp(0).flip(0)
    return tails - tails[0]


def _log_choose(total: int, taken: Tensor) -> Tensor:
    # lgamma is infinite at 0 and below, which gives no ways to take too many.
    return math.lgamma(total + 1) - (taken + 1).lgamma() - (total - taken + 1).lgamma()
