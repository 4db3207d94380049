"""The same programs in real processes, linked by TLS over loopback. This needs aiohttp."""

import contextlib
import multiprocessing
import pickle
import secrets
import socket
import struct
import time
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from falkor_torch import network, ops
from falkor_torch.crypto import Identity, PublicIdentity
from falkor_torch.errors import ProtocolError, checked_integer
from falkor_torch.parties import Expect, PartyId, Program, Send
from falkor_torch.schemes import Member, Total, session_of
from falkor_torch.schemes.setting import DEFAULT_RATE
from falkor_torch.simulator.scenario import Choice, Drops, Scenario

MAX_PROCESSES = 256
_BARRIER = "barrier"
_MOMENT = struct.Struct("<d")
_NOTICE_SECONDS = 0.002  # for each party that must hear of the moment


@dataclass(frozen=True, eq=False)
class Measurement:
    """The result of the last round, and how long each round took by the real clock."""

    sum: Tensor = field(repr=False)
    clients: list[int]
    seconds: list[float]


@dataclass
class _Record:
    """What a process tells its parent. Times are by the machine's monotonic clock."""

    starts: list[float] = field(default_factory=list)
    results: dict[int, float] = field(default_factory=dict)  # when it learnt each round's sum
    total: Total | None = None
    abort: tuple[float, ProtocolError] | None = None


def run_in_processes(
    name: Choice,
    inputs: Tensor,
    *,
    drop: Drops = (),
    active_server: bool = False,
    corrupt_rate: float = DEFAULT_RATE,
    dropout_rate: float | None = None,
    rounds: int = 1,
    timeout: float = 60,
) -> Measurement:
    """Run what `simulate` would, with a process for each party, which makes its own keys.

    `timeout` is the seconds that a step may take. As ever with `multiprocessing`, a script needs
    an `if __name__ == "__main__"` guard, and a protocol of your own must be importable.
    """
    setting = {"active_server": active_server, "corrupt_rate": corrupt_rate, "rounds": rounds}
    scenario = Scenario.of(name, inputs, drop, dropout_rate, **setting)
    checked_integer("the number of processes", len(scenario.parties), 1, MAX_PROCESSES)
    ops.aes_backends()  # compile here, where a failure is raised
    records = _run_all(scenario, timeout)
    ordered = sorted(
        (record.abort[0], me, record.abort[1]) for me, record in records if record.abort
    )
    aborts = {me: error for _, me, error in ordered}
    total = scenario.total((record.total for _, record in records), aborts)
    scenario.check_all_dropped(aborts)
    _, server = records[scenario.protocol.setting.server]
    seconds = [
        max(record.results.get(number, start) for _, record in records) - start
        for number, start in enumerate(server.starts)
    ]
    return Measurement(total.sum, sorted(total.clients), seconds)


def _run_all(scenario: Scenario, timeout: float) -> list[tuple[PartyId, _Record]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}._preload"])
    pipes = []
    with contextlib.ExitStack() as stack:
        for me in scenario.parties:
            pipe, far_end = context.Pipe()
            # Plain pickles, since torch would move tensors to shared memory.
            task = pickle.dumps(_cut_down(scenario, me))
            process = context.Process(target=_play, args=(task, me, far_end, timeout))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            far_end.close()
            pipes.append(stack.enter_context(pipe))
        try:
            directory, addresses = zip(*(pipe.recv() for pipe in pipes), strict=True)
            roster = directory, addresses[scenario.protocol.setting.server], secrets.token_bytes()
            for pipe in pipes:
                pipe.send(roster)
            return [(me, pickle.loads(pipe.recv_bytes())) for me, pipe in enumerate(pipes)]
        except (EOFError, ConnectionError):
            raise ProtocolError("a party's process crashed; its error is on stderr") from None


def _cut_down(scenario: Scenario, me: PartyId) -> Scenario:
    """Leave a party with no input but its own."""
    inputs = scenario.inputs
    own = inputs[me].clone() if me < len(inputs) else inputs.new_zeros(1)
    return replace(scenario, inputs=own.expand_as(inputs))


def _play(task: bytes, me: PartyId, parent: Connection, timeout: float) -> None:
    torch.set_num_threads(1)
    scenario: Scenario = pickle.loads(task)
    setting, identity = scenario.protocol.setting, Identity.generate()
    listener = socket.create_server(("127.0.0.1", 0)) if me == setting.server else None
    parent.send((identity.public, listener and f"127.0.0.1:{listener.getsockname()[1]}"))
    directory: list[PublicIdentity]
    directory, address, run = parent.recv()
    if me == setting.server:
        peers = {party: network.Peer(directory[party]) for party in scenario.parties if party != me}
    else:
        peers = {setting.server: network.Peer(directory[setting.server], address)}
    member, record = Member(me, setting, identity, directory, session_of(run, directory)), _Record()
    try:
        network.run_over_tls(
            _all_phases(scenario, member, record),
            me=me,
            identity=identity,
            peers=peers,
            session=member.session,
            listen=listener,
            timeout=timeout,
        )
    except ProtocolError as error:
        record.abort = time.monotonic(), error
    parent.send_bytes(pickle.dumps(record))


def _all_phases(scenario: Scenario, me: Member, record: _Record) -> Program[None]:
    state = yield from scenario.set_up(me)
    for number in range(me.setting.rounds):
        record.starts.append((yield from _barrier(scenario, me)))
        if total := (yield from scenario.round(me.in_round(number, state))):
            record.results[number] = time.monotonic()
            if number == me.setting.rounds - 1:
                record.total = Total(total.sum, list(total.clients))
    yield from _barrier(scenario, me)  # so that no process ends while another is being timed


def _barrier(scenario: Scenario, me: Member) -> Program[float]:
    """Let all that are left go on at one moment, and return it."""
    if me.id == me.setting.server:
        present = yield Expect(_BARRIER, set(scenario.parties) - {me.id}, 0, at_least=0)
        start = time.monotonic() + _NOTICE_SECONDS * len(present)
        yield Send(_BARRIER, dict.fromkeys(present, _MOMENT.pack(start)))
        return start
    (start,) = _MOMENT.unpack((yield from me.ask(_BARRIER, b"", _MOMENT.size)))
    time.sleep(max(0, start - time.monotonic()))
    return float(start)
