"""`simulate`: every party in this process, on a virtual clock."""

import gc
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from falkor_torch import ops
from falkor_torch.crypto import Identity
from falkor_torch.errors import ProtocolError, check_type, checked_integer
from falkor_torch.parties import PartyId, Program
from falkor_torch.schemes import Member, session_of
from falkor_torch.schemes.setting import DEFAULT_RATE
from falkor_torch.simulator.engine import EventQueue, Interference
from falkor_torch.simulator.links import Links, Network
from falkor_torch.simulator.report import Cost, Report
from falkor_torch.simulator.scenario import Choice, Drops, Scenario

T = TypeVar("T")


def simulate(
    name: Choice,
    inputs: Tensor,
    *,
    drop: Drops = (),
    active_server: bool = False,
    corrupt_rate: float = DEFAULT_RATE,
    dropout_rate: float | None = None,
    rounds: int = 1,
    network: Network | None = None,
    seed: int = 0,
    interfere: Interference | None = None,
) -> Report:
    """Run a protocol with real cryptography, as if each party had one core of its own.

    Args:
        name: A key of `PROTOCOLS`, or a subclass of `Protocol`.
        inputs: int64[clients, length].
        drop: Clients that vanish just before they would send their input, or a mapping from
            clients to the steps before which they do.
        active_server: Run the form that keeps inputs private from a server that cheats.
        corrupt_rate: The share of the clients that may collude with the server.
        dropout_rate: The share that the protocol is sized to lose. By default 5%, or the share
            in `drop` if that is more, up to 40%.
        rounds: How many aggregations of these inputs follow one set-up.
        network: By default, one with no latency and no limits.
        seed: For the draw of latencies. Keys always come from the operating system.
        interfere: Sees each message, and returns what arrives instead, each with a delay in
            seconds. So it can lose, repeat, delay or damage messages.

    Raises:
        ProtocolError: The protocol aborted, for example after too many dropouts.
        EncodingError: The inputs do not fit the protocol.
    """
    network = Network() if network is None else network
    check_type("network", network, Network)
    scenario = Scenario.of(
        name,
        inputs,
        drop,
        dropout_rate,
        active_server=active_server,
        corrupt_rate=corrupt_rate,
        rounds=rounds,
    )
    setting, parties = scenario.protocol.setting, len(scenario.parties)
    links = Links(network, setting.server, parties, checked_integer("seed", seed, 0, 2**64 - 1))
    members = _members(scenario)
    aborts: dict[PartyId, ProtocolError] = {}
    steps: Counter[str] = Counter()

    def run(programs: Mapping[PartyId, Program[T]]) -> tuple[dict[PartyId, T], Cost]:
        queue = EventQueue(programs, setting.server, parties, links, interfere)
        with _steady_timing():
            queue.run()
        aborts.update(queue.aborts)
        steps.update(queue.steps)
        return queue.results, queue.cost()

    states, setup = run({me.id: scenario.set_up(me) for me in members})
    costs = []
    for number in range(rounds):
        present = (me.in_round(number, states[me.id]) for me in members if me.id not in aborts)
        results, cost = run({me.id: scenario.round(me) for me in present})
        total = scenario.total(results.values(), aborts)
        costs.append(cost)
    scenario.check_all_dropped(aborts)
    return Report(
        **vars(Cost.mean(costs)),
        sum=total.sum,
        clients=sorted(total.clients),
        error_bound=scenario.protocol.error_bound,
        setup=setup,
        rounds=rounds,
        steps=dict(steps),
        left={party: str(error) for party, error in sorted(aborts.items())},
    )


def _members(scenario: Scenario) -> list[Member]:
    ops.aes_backends()  # load the native library before any clock starts
    identities = [Identity.generate() for _ in scenario.parties]
    directory = [identity.public for identity in identities]
    session = session_of(secrets.token_bytes(), directory)
    return [
        Member(me, scenario.protocol.setting, identity, directory, session)
        for me, identity in enumerate(identities)
    ]


@contextmanager
def _steady_timing() -> Iterator[None]:
    """Give a party one thread, and never charge it for collecting the garbage of all."""
    threads, collecting = torch.get_num_threads(), gc.isenabled()
    torch.set_num_threads(1)
    gc.disable()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        if collecting:
            gc.enable()
