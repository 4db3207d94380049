"""No server answers two requests that share an upload, whatever becomes of its store."""

import contextlib
import os
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import falkor_torch as ft
from falkor_torch.aggregation import server as servers
from tests.aggregation.federation import Federation, sent, vector
from tests.aggregation.test_server import cohorts

PRIVACY = ft.Privacy(clip_norm=1, noise_multiplier=50, rounds=3)


def durable(folder, template=None, **options):
    federation = Federation(
        template or vector(1, 2), stores=[folder / "0", folder / "1"], **options
    )
    federation.restart()
    return federation


@pytest.fixture
def federation(tmp_path, reboot):
    return durable(tmp_path)


def put_in_place_of_the_store(federation, data):
    """With None there is no file. The clients then enrol again."""
    federation.stores[0].unlink()
    if data is not None:
        federation.stores[0].write_bytes(data)
    federation.restart()
    for client in federation.clients:
        federation.enrol(client)


def run(federation, number):
    return federation.open(federation.total(federation.uploads(number)))


@pytest.mark.parametrize("reboots", [False, True])
@pytest.mark.parametrize("fate", ["lost", "emptied", "restored"])
def test_a_store_that_forgets_gives_no_second_answer_and_the_job_goes_on(
    federation, fate, reboots, reboot
):
    three, two = cohorts(federation)
    backup = federation.stores[0].read_bytes()
    federation.servers[0].share(three)
    if reboots:
        reboot()
    put_in_place_of_the_store(federation, {"lost": None, "emptied": b"", "restored": backup}[fate])
    with pytest.raises(ft.ProtocolError, match=r"already answered|unspent ticket"):
        federation.servers[0].share(two)
    assert federation.servers[0].ticket(0).value != dict(two.round.tickets)[0]
    with pytest.raises(ft.ProtocolError, match="unspent ticket"):
        federation.servers[0].share(two)
    assert run(federation, 1).mean["w"].tolist() == [1, 2]


def test_a_ticket_outlives_a_restart_until_another_number_is_asked_for(federation):
    first, cohort = federation.servers[0].ticket(0), cohorts(federation)[0]
    federation.restart()
    assert federation.servers[0].ticket(0) == first
    federation.servers[0].ticket(1)
    with pytest.raises(ft.ProtocolError, match="unspent ticket"):
        federation.servers[0].share(cohort)
    assert federation.servers[0].ticket(0) != first


def test_a_ticket_outlives_a_write_that_breaks_off(federation, monkeypatch):
    cohort = cohorts(federation)[0]

    def break_off(path, data):
        path.open("wb").close()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.write_bytes", break_off)
        with pytest.raises(KeyboardInterrupt):
            federation.servers[0].share(cohort)
    federation.restart()
    assert federation.servers[0].share(cohort).cohort_digest == cohort.digest


def test_a_reboot_loses_the_open_round_and_no_answer(federation, reboot):
    answered = cohorts(federation)[0]
    share, still_open = federation.servers[0].share(answered), cohorts(federation, 1)[0]
    reboot()
    federation.restart()
    assert federation.servers[0].share(answered) == share
    with pytest.raises(ft.ProtocolError, match="rebooted"):
        federation.servers[0].share(still_open)


def test_a_ticket_stays_spent_if_the_answer_cannot_be_recorded(federation):
    three, two = cohorts(federation)
    federation.stores[0].rename(federation.stores[0].with_name("moved"))
    with pytest.raises(ft.StoreError):
        federation.servers[0].share(three)
    federation.stores[0].with_name("moved").rename(federation.stores[0])
    federation.restart()
    with pytest.raises(ft.ProtocolError, match="already answered"):
        federation.servers[0].share(two)
    assert federation.servers[0].share(three).cohort_digest == three.digest


def test_a_round_must_hold_this_servers_own_ticket(federation):
    cohort = cohorts(federation)[0]
    (_, own), (_, other) = cohort.round.tickets
    for tickets in [(), ((1, other),), ((1, own),), ((0, other), (1, own))]:
        with pytest.raises(ft.ProtocolError, match="ticket"):
            federation.servers[0].share(
                replace(cohort, round=replace(cohort.round, tickets=tickets))
            )
    with pytest.raises(ft.ProtocolError, match="has no ticket"):
        federation.servers[0].share(
            replace(cohort, round=replace(cohort.round, tickets=(), kind="version 1"))
        )
    with pytest.raises(ft.ArgumentError, match="no rounds in format version 1"):
        federation.servers[0].finish_old_round(0)
    assert federation.servers[0].share(cohort).cohort_digest == cohort.digest


def test_a_round_takes_one_ticket_of_each_server_in_any_order(federation):
    job, (first, second) = federation.job, (each.ticket(4) for each in federation.servers)
    assert job.round(4, tickets=[first, second]) == job.round(4, tickets=[second, first])
    for tickets, cause in [
        ([first], r"these are from \[0\]"),
        ([first, first], r"these are from \[0, 0\]"),
        ([first, replace(second, number=5)], "for round 5"),
        ([first, replace(second, job_digest=bytes(32))], "is for job"),
    ]:
        with pytest.raises(ft.ProtocolError, match=cause):
            job.round(4, tickets=tickets)


def test_servers_with_no_store_take_tickets_too():
    federation = Federation(vector(1, 2), stores=[None, None])
    three, two = cohorts(federation)
    federation.servers[0].share(three)
    twin = ft.Server(federation.job, federation.identities[0])
    twin.enrol(*(client.enrolments()[0] for client in federation.clients))
    with pytest.raises(ft.ProtocolError, match="already answered"):
        twin.share(two)


def test_a_runtime_folder_that_others_can_change_is_refused(federation):
    federation.servers[0].ticket(0)
    os.chmod(f"{os.environ['FALKOR_RUNTIME_DIR']}/falkor_torch-{os.geteuid()}", 0o777)
    with pytest.raises(ft.StoreError, match="only this user"):
        federation.servers[0].ticket(0)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from("oooaaaabrlx"), st.integers(0, 7)), min_size=12))
def test_no_history_gives_two_answers_for_one_upload(tmp_path_factory, reboot, history):
    federation = durable(tmp_path_factory.mktemp("history"))
    requests, backups, answered = list(cohorts(federation)), [b""], {}
    for event, choice in history:
        with contextlib.suppress(ft.ProtocolError):
            if event == "o":
                requests += cohorts(federation, choice % 3)
            elif event == "a":
                cohort = requests[-1 - choice % len(requests)]
                federation.servers[0].share(cohort)
                assert answered.setdefault(cohort.round.digest, cohort) == cohort
            elif event == "b":
                backups.append(federation.stores[0].read_bytes())
            elif event == "x":
                reboot()
                federation.restart()
            else:
                backup = backups[choice % len(backups)] if event == "r" else None
                put_in_place_of_the_store(federation, backup)


def test_noise_is_new_when_a_number_comes_again_after_a_loss(tmp_path, reboot):
    federation = durable(tmp_path, {"w": torch.zeros(10_000)}, privacy=PRIVACY)
    first = run(federation, 0).mean["w"]
    federation.stores[1].unlink()
    put_in_place_of_the_store(federation, None)
    second = run(federation, 0).mean["w"]
    assert abs(float(torch.stack([first, second]).corrcoef()[0, 1])) < 0.1


def test_noise_of_another_sampler_is_never_drawn_for_an_old_answer(tmp_path, monkeypatch):
    federation = durable(tmp_path, privacy=PRIVACY)
    cohort = cohorts(federation)[0]
    federation.servers[0].share(cohort)
    monkeypatch.setattr(servers, "SAMPLER_VERSION", servers.SAMPLER_VERSION + 1)
    with pytest.raises(ft.ProtocolError, match="cannot draw again"):
        federation.servers[0].share(cohort)
    put_in_place_of_the_store(federation, None)
    with pytest.raises(ft.ProtocolError, match="already answered"):
        federation.servers[0].share(cohort)
    assert run(federation, 1).clients == 4


def test_epsilon_outlives_a_reboot(tmp_path, reboot):
    federation = durable(tmp_path, privacy=PRIVACY)
    for number in range(2):
        run(federation, number)
        reboot()
        federation.restart()
    assert federation.servers[0].epsilon(1e-5) == PRIVACY.epsilon(2, 1e-5)


@pytest.mark.parametrize("reboots", [False, True])
def test_epsilon_raises_after_a_loss(tmp_path, reboot, reboots):
    federation = durable(tmp_path, privacy=PRIVACY)
    run(federation, 0)
    if reboots:
        reboot()
    put_in_place_of_the_store(federation, None)
    with pytest.raises(ft.StoreError, match="too few"):
        federation.servers[0].epsilon(1e-5)
    run(federation, 1)
    reboot()
    federation.restart()
    with pytest.raises(ft.StoreError, match="too few"):
        federation.servers[0].epsilon(1e-5)


def test_a_lost_store_gives_no_new_budget(tmp_path, reboot):
    federation = durable(tmp_path, privacy=PRIVACY)
    for number in range(3):
        run(federation, number)
        put_in_place_of_the_store(federation, None)
    with pytest.raises(ft.BudgetError, match="3 rounds"):
        federation.servers[0].ticket(3)


def test_every_flipped_bit_in_a_store_is_refused_or_changes_nothing(federation, rng):
    federation.servers[0].revoke(federation.clients[3].id)
    federation.servers[0].open_round(federation.job.round(0))
    three, two = cohorts(federation)
    share, clients = federation.servers[0].share(three), federation.servers[0].enrolled()
    identity, path = sent(federation.identities[0]), federation.stores[0]
    enrolment = federation.clients[0].enrolments()[0]
    whole, refused = path.read_bytes(), 0
    in_use = [place for place, byte in enumerate(whole) if byte]
    for place in [*range(16, 100), *rng.choice(in_use, 400), whole.index(three.digest) - 1]:
        data = bytearray(whole)
        data[place] ^= 1 << rng.integers(8)
        path.write_bytes(data)
        try:
            with ft.Server(federation.job, identity, store=path) as server:
                server.enrol(enrolment)
                assert (server.share(three), server.enrolled()) == (share, clients)
                with pytest.raises(ft.ProtocolError, match="already answered"):
                    server.share(two)
        except ft.StoreError:
            refused += 1
    assert refused > 300
