"""Every registered protocol, in every form, ends in the right sum or in a typed abort."""

import functools
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from falkor_torch.errors import EncodingError, ProtocolError
from falkor_torch.schemes import INPUT, Setting
from falkor_torch.simulator import PROTOCOLS, Network, simulate
from falkor_torch.simulator.processes import run_in_processes
from tests.simulator.forms import FORMS, check_sum, signed_inputs

every_form = pytest.mark.parametrize(("name", "active"), FORMS)

CLIENTS = 20  # enough for sparse graphs, a ring of groups, and one corrupt client


def cohort(name):
    return CLIENTS if PROTOCOLS[name].tolerates_dropouts else 3


@functools.cache
def steps_of(name, active, clients):
    """Return each step at which clients send, in order, with those that do."""
    senders = defaultdict(list)

    def note(envelope):
        if envelope.sender < clients:
            senders[envelope.step].append(envelope.sender)
        return [(envelope, 0)]

    simulate(name, signed_inputs(name, clients, 1), active_server=active, interfere=note)
    return dict(senders)


@every_form
@pytest.mark.parametrize(("clients", "length"), [(2, 1), (3, 4097), (13, 37)])
def test_the_sum_is_right_at_odd_sizes(name, active, clients, length):
    inputs = signed_inputs(name, clients, length)
    before = inputs.clone()
    network = Network(latency=[0.001, 0.03, 0.2], client_bandwidth=1e7)
    report = simulate(name, inputs, active_server=active, rounds=2, network=network)
    assert report.clients == list(range(clients))
    assert report.left == {}
    assert report.error_bound <= clients
    check_sum(report, inputs, report.error_bound)
    assert torch.equal(inputs, before)


@every_form
def test_a_dropout_at_each_step(name, active, rng):
    clients = cohort(name)
    inputs, senders = signed_inputs(name, clients, 5), steps_of(name, active, clients)
    steps = list(senders)
    for step in steps:
        leaver = int(rng.choice(senders[step]))
        run = functools.partial(simulate, name, inputs, drop={leaver: step}, active_server=active)
        if PROTOCOLS[name].tolerates_dropouts:
            report = run()
            missed = [leaver] if steps.index(step) <= steps.index(INPUT) else []
            assert report.clients == [i for i in range(clients) if i not in missed]
            assert list(report.left) == [leaver]
            check_sum(report, inputs)
        else:
            with pytest.raises(ProtocolError):
                run()


@every_form
def test_too_many_dropouts_abort(name, active):
    inputs = signed_inputs(name, 6, 3)
    with pytest.raises(ProtocolError, match="input"):
        simulate(name, inputs, drop=range(1, 6), active_server=active)


@every_form
def test_in_real_processes_with_a_dropout_at_every_step(name, active):
    if not PROTOCOLS[name].tolerates_dropouts:
        inputs = signed_inputs(name, 2, 50)
        error_bound = PROTOCOLS[name](Setting(2, 50)).error_bound
        check_sum(run_in_processes(name, inputs, rounds=2), inputs, error_bound)
        with pytest.raises(ProtocolError, match="input"):
            run_in_processes(name, inputs, drop=[1])
        return
    steps = list(steps_of(name, active, 3))
    inputs, drop = signed_inputs(name, 2 * len(steps) + 1, 50), dict(enumerate(steps))
    rate = len(steps) / len(inputs)
    measured = run_in_processes(name, inputs, drop=drop, active_server=active, dropout_rate=rate)
    assert measured.clients == list(range(steps.index(INPUT) + 1, len(inputs)))
    assert measured.seconds[0] > 0
    check_sum(measured, inputs)


@every_form
def test_repeated_and_overtaken_messages_change_nothing(name, active, rng):
    inputs = signed_inputs(name, 4, 3)
    report = simulate(
        name,
        inputs,
        active_server=active,
        interfere=lambda envelope: [(envelope, rng.random()), (envelope, rng.random())],
    )
    assert len(report.clients) == 4
    check_sum(report, inputs, report.error_bound)


@every_form
def test_a_lost_or_malformed_message_gives_the_sum_or_an_abort(name, active, rng):
    inputs, seen = signed_inputs(name, 3, 3), {}

    def kind(envelope):
        return envelope.step, envelope.sender < 3

    def note(envelope):
        seen.setdefault(kind(envelope), (envelope.sender, envelope.receiver))
        return [(envelope, 0)]

    simulate(name, inputs, active_server=active, interfere=note)
    damages = [
        lambda body: [],
        lambda body: [b""],
        lambda body: [body[:-1]],
        lambda body: [body[: rng.integers(len(body))] + rng.bytes(3)],
    ]
    for target, ends in seen.items():
        for damage in damages:

            def spoil(envelope, target=target, ends=ends, damage=damage):
                if (kind(envelope), (envelope.sender, envelope.receiver)) != (target, ends):
                    return [(envelope, 0)]
                bodies = damage(bytes(envelope.body))
                # Other bytes of the same size may be just another input.
                sized = [body + b"\0" * (len(body) == len(envelope.body)) for body in bodies]
                return [(replace(envelope, body=body), 0) for body in sized]

            try:
                report = simulate(name, inputs, active_server=active, interfere=spoil)
            except ProtocolError:
                continue
            check_sum(report, inputs, report.error_bound)


@pytest.mark.parametrize("name", PROTOCOLS)
def test_an_input_that_could_overflow_is_refused(name):
    inputs = signed_inputs(name, 3, 2)
    inputs[1, 1] -= 1
    with pytest.raises(EncodingError, match="scale them down"):
        simulate(name, inputs)


@pytest.mark.parametrize("name", sorted(PROTOCOLS.keys() - {"plain"}))
def test_what_a_client_sends_looks_random_and_is_new_each_round(name):
    sent = []

    def listen(envelope):
        if (envelope.sender, envelope.step) == (0, INPUT):
            sent.append(torch.frombuffer(bytearray(envelope.body), dtype=torch.uint8))
        return [(envelope, 0)]

    simulate(name, torch.zeros(3, 2000, dtype=torch.int64), rounds=2, interfere=listen)
    first, second = sent
    assert (first == 0).float().mean() < 0.3
    assert (first == second).float().mean() < 0.3
