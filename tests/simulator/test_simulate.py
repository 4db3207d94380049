"""The virtual clock, the byte counts and the arguments of `simulate`."""

import gc
import itertools
from dataclasses import replace

import pytest
import torch

import falkor_torch as ft
from falkor_torch.errors import ArgumentError, EncodingError, ProtocolError
from falkor_torch.parties import Send
from falkor_torch.schemes import Protocol
from falkor_torch.schemes.plain import Plain
from falkor_torch.simulator import Network, engine, simulate
from falkor_torch.simulator.processes import run_in_processes

INPUTS = torch.arange(4000).view(4, 1000)  # 64,000 bits each


@pytest.fixture
def cpu(monkeypatch):
    """Computation takes no time, but what a program adds to this list."""
    spent = []
    monkeypatch.setattr(engine, "time", type("Clock", (), {"thread_time": lambda: sum(spent)}))
    return spent


@pytest.mark.parametrize(
    ("network", "seconds"),
    [
        (Network(), 0),
        (Network(latency=0.25), 0.25),
        (Network(client_bandwidth=64_000), 1),
        (Network(server_bandwidth=64_000), 4),
        (Network(0.25, client_bandwidth=8000, server_bandwidth=64_000), 8.25),
        (Network(deadline=30), 0),
        (Network(overhead=1), 5),
        (Network(overhead=1, cores=1), 8),
        (Network(overhead=1, cores=2), 6),
    ],
)
def test_the_time_of_one_upload(cpu, network, seconds):
    assert simulate("plain", INPUTS, network=network).seconds == pytest.approx(seconds)


def test_clients_compute_side_by_side_and_the_last_step_counts(cpu):
    class Slow(Plain):
        def client(self, me, values):
            cpu.append(1 + me.id)
            yield from super().client(me, values)
            cpu.append(100)

        def server(self, me):
            total = yield from super().server(me)
            cpu.append(10)
            return total

    report = simulate(Slow, INPUTS, network=Network(latency=0.5), rounds=2)
    assert (report.seconds, report.client_seconds, report.server_seconds) == (14.5, 102.5, 10)


@pytest.mark.parametrize(
    ("name", "active", "trips"),
    [("falkor", False, 3), ("stevens", False, 5), ("bell", False, 7), ("bell", True, 9)],
)
def test_latency_adds_up_by_the_trip(cpu, name, active, trips):
    assert simulate(name, INPUTS, active_server=active, network=Network(1)).seconds == trips


def test_the_server_sends_one_message_at_a_time(cpu):
    report = simulate("bonawitz", INPUTS[:, :1], network=Network(server_bandwidth=8))
    both_ways = report.server_bytes_sent + report.server_bytes_received
    assert max(report.server_bytes_sent, report.server_bytes_received) < report.seconds < both_ways


def test_a_silent_dropout_costs_the_deadline(cpu):
    assert simulate("plain", INPUTS, drop=[2], network=Network(1)).seconds == 1
    assert simulate("plain", INPUTS, drop=[2], network=Network(1, deadline=30)).seconds == 30


def test_a_straggler_is_left_out_at_the_deadline(cpu):
    def delay(envelope):
        return [(envelope, 9 * ((envelope.sender, envelope.step) == (1, "input")))]

    report = simulate("bonawitz", INPUTS, network=Network(deadline=5), interfere=delay)
    assert (report.clients, report.seconds) == ([0, 2, 3], 5)
    assert torch.equal(report.sum, INPUTS[[0, 2, 3]].sum(0))


def test_latencies_are_drawn_by_the_seed(cpu):
    network = Network(latency=range(1, 1000))
    times = [simulate("plain", INPUTS, network=network, seed=s).seconds for s in (1, 1, 2)]
    assert times[0] == times[1] != times[2]


def test_bytes_are_those_of_the_real_messages():
    seen = []
    report = simulate("acorn", INPUTS, interfere=lambda e: seen.append(e) or [(e, 0)])
    assert report.server_bytes_sent == sum(len(bytes(e.body)) for e in seen if e.sender == 4)
    assert report.client_bytes_sent == sum(len(bytes(e.body)) for e in seen if e.sender == 0)
    assert report.server_bytes_received == sum(report.steps.values())


def test_a_set_up_is_counted_apart_and_shared_among_rounds(cpu):
    report = simulate("falkor", INPUTS, rounds=4, network=Network(1), drop=[0])
    assert (report.setup.seconds, report.seconds, report.amortised_seconds) == (3, 3, 3.75)
    assert report.setup.client_bytes_sent > 3000
    assert report.clients == [1, 2, 3]


def test_the_dropout_rate_follows_drop_unless_it_is_given():
    inputs = torch.ones(10, 1, dtype=torch.int64)
    assert simulate("bell", inputs, drop=torch.arange(4)).sum.tolist() == [6]
    with pytest.raises(ProtocolError, match="needs 9 messages and has 8"):
        simulate("bell", inputs, drop=[0, 1], dropout_rate=0.1)


def test_the_process_is_left_as_it_was(threads):
    with pytest.raises(ProtocolError):
        simulate("plain", INPUTS, drop=[0, 1, 2])
    assert gc.isenabled()
    assert torch.get_num_threads() == threads


def test_falkor_refuses_a_job_with_other_terms():
    def halve(envelope):
        if envelope.step == "job":
            job = ft.Job.from_bytes(envelope.body)
            other = ft.Job(job.layout, job.servers, min_clients=2, max_clients=job.max_clients)
            envelope = replace(envelope, body=other.to_bytes())
        return [(envelope, 0)]

    with pytest.raises(ProtocolError, match="not the one that was agreed"):
        simulate("falkor", INPUTS, interfere=halve)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": "bel"}, ArgumentError, "one of plain, falkor"),
        ({"name": Protocol}, ArgumentError, "complete subclass"),
        ({"inputs": INPUTS.float()}, EncodingError, "round floats"),
        ({"inputs": INPUTS[0]}, EncodingError, "clients, length"),
        ({"inputs": INPUTS[:1]}, ArgumentError, "number of clients"),
        ({"inputs": INPUTS[:, :0]}, ArgumentError, "length"),
        ({"inputs": [[1], [2]]}, ArgumentError, "Tensor"),
        ({"drop": [4]}, ArgumentError, "a client in drop"),
        ({"drop": 1}, ArgumentError, "drop"),
        ({"drop": torch.tensor(1)}, ArgumentError, "drop"),
        ({"drop": [[1]]}, ArgumentError, "a client in drop"),
        ({"drop": [False, False, True, False]}, ArgumentError, "not a mask"),
        ({"drop": torch.arange(4) == 2}, ArgumentError, "not a mask"),
        ({"drop": {1: "inptu"}}, ArgumentError, "never reaches"),
        ({"active_server": True}, ArgumentError, "no active_server form"),
        ({"corrupt_rate": 5}, ArgumentError, "corrupt_rate"),
        ({"corrupt_rate": 0.5}, ArgumentError, "two honest clients"),
        ({"dropout_rate": float("nan")}, ArgumentError, "dropout_rate"),
        ({"rounds": 0}, ArgumentError, "rounds"),
        ({"network": 0.1}, ArgumentError, "Network"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        simulate(**{"name": "plain", "inputs": INPUTS, **arguments})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *itertools.product(["latency"], [-1, [], [1, float("nan")], "1", [[1]]]),
        *itertools.product(["client_bandwidth", "server_bandwidth", "deadline"], [0, "1"]),
        *itertools.product(["overhead", "cores"], [-1, "1"]),
    ],
)
def test_a_bad_network_is_named(name, value):
    with pytest.raises(ArgumentError, match=name):
        Network(**{name: value})


@pytest.mark.parametrize("name", ["bonawitz", "shamir"])
def test_a_run_that_would_fill_the_memory_is_refused(name):
    with pytest.raises(ArgumentError, match="GB of shares"):
        simulate(name, torch.zeros(100_000, 1, dtype=torch.int64))


def test_clients_have_no_links_to_each_other():
    class Gossips(Plain):
        def client(self, me, values):
            yield Send("chat", {0: b""})

    with pytest.raises(ArgumentError, match="no link"):
        simulate(Gossips, INPUTS)


def test_too_many_processes_are_refused():
    with pytest.raises(ArgumentError, match="processes"):
        run_in_processes("plain", INPUTS.view(400, 10))
