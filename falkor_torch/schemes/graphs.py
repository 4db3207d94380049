"""Who holds whose shares, in the protocols with pairwise masks."""

import random
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import TypeAlias

import torch
from typing_extensions import override

from falkor_torch.errors import ProtocolError
from falkor_torch.parties import Expect, PartyId, Program
from falkor_torch.schemes import bounds
from falkor_torch.schemes.bodies import ID_BYTES, pack_ids, unpack_ids
from falkor_torch.schemes.bounds import Degree
from falkor_torch.schemes.member import Member
from falkor_torch.schemes.setting import Setting
from falkor_torch.schemes.views import quorum
from falkor_torch.wire import Buffer

Holders: TypeAlias = dict[PartyId, set[PartyId]]

_CHOICE = "neighbours"


class Graph(ABC):
    """A client's peers are its holders, and those whose holder it is."""

    def __init__(self, degree: Degree) -> None:
        self.degree = degree
        self.most_peers = degree.holders

    def choose(self, me: Member) -> Program[Collection[PartyId]]:
        """As a client, return who may hold its shares, if the server introduces them."""
        yield from ()
        return me.setting.everyone

    @abstractmethod
    def arrange(self, me: Member, clients: set[PartyId]) -> Program[Holders]:
        """As the server, return the holders of each client, from among those that are left."""


class CompleteGraph(Graph):
    """Everyone holds a share. The threshold is a majority, or a quorum if the server may cheat."""

    def __init__(self, setting: Setting) -> None:
        threshold = quorum(setting.clients, setting.corrupt if setting.active_server else 0)
        threshold = max(threshold, setting.corrupt + 1)
        setting.require(threshold <= setting.survivors, f"a threshold of {threshold:,} shares")
        super().__init__(Degree(setting.clients, threshold))

    @override
    def arrange(self, me: Member, clients: set[PartyId]) -> Program[Holders]:
        yield from ()
        return dict.fromkeys(clients, clients)


class RingGraph(Graph):
    """The server puts the clients on a ring in a random order, and links each to the nearest."""

    @override
    def arrange(self, me: Member, clients: set[PartyId]) -> Program[Holders]:
        yield from ()
        order = torch.randperm(me.setting.clients, generator=me.generator).tolist()
        reach = self.degree.holders // 2
        ring = order[-reach:] + order + order[:reach]
        return {
            client: clients.intersection(ring[at : at + 2 * reach + 1]) - {client}
            for at, client in enumerate(order)
            if client in clients
        }


class ChosenGraph(Graph):
    """Each client draws its own holders, and serves at most three times as many others."""

    def __init__(self, degree: Degree) -> None:
        super().__init__(degree)
        self.most_peers = 4 * degree.holders

    @override
    def choose(self, me: Member) -> Program[Collection[PartyId]]:
        others = random.SystemRandom().sample(range(me.setting.clients - 1), self.degree.holders)
        chosen = {other + (other >= me.id) for other in others}
        yield me.tell(_CHOICE, pack_ids(chosen))
        return chosen

    @override
    def arrange(self, me: Member, clients: set[PartyId]) -> Program[Holders]:
        choices: dict[PartyId, Collection[PartyId]] = {}

        def take(client: PartyId, body: Buffer) -> None:
            chosen = unpack_ids(body, me.setting.clients)
            if len(chosen) != self.degree.holders or client in chosen:
                raise ProtocolError("it chose the wrong number of neighbours")
            choices[client] = chosen

        yield Expect(_CHOICE, clients, self.degree.holders * ID_BYTES, me.setting.survivors, take)
        left = set(choices)
        return {client: left.intersection(chosen) for client, chosen in choices.items()}


def sparse_graph(setting: Setting) -> Graph:
    """Return the graph of the lowest degree that is safe. With few clients it is complete."""
    if setting.active_server:
        degree = bounds.chosen_degree(setting)
        return ChosenGraph(degree) if degree else CompleteGraph(setting)
    degree = bounds.ring_degree(setting)
    return RingGraph(degree) if degree else CompleteGraph(setting)


def peers_of(holders: Holders) -> Holders:
    """Return each client's peers."""
    peers = {client: set(its) for client, its in holders.items()}
    for client, its in holders.items():
        for holder in its:
            peers[holder].add(client)
    return peers
