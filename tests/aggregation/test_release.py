"""Retries, crashes and refusals of a round that ends in work on shares."""

import copy
import dataclasses
import shutil
import sqlite3

import numpy as np
import pytest
import torch

import falkor_torch as ft
from falkor_torch import mpc
from falkor_torch.aggregation import deal
from falkor_torch.mpc import session
from falkor_torch.parties import Expect, Send, run_together
from tests.aggregation.federation import Federation, sent, vector
from tests.mpc import oracle
from tests.network.test_links import run_mesh
from tests.test_stored_formats import V1, load

RELEASE = mpc.FedAdam(lr=1, variant="falkor")
UPDATE = vector(0.5, 1, -2, dtype=torch.float64)


class CrashError(Exception):
    pass


class Durable(Federation):
    def __init__(self, folder, servers=2):
        stores = [folder / f"store-{index}" for index in range(servers)]
        super().__init__(UPDATE, 2, servers, stores=stores, release=RELEASE)
        self.oracle = oracle.Optimizer(RELEASE)

    def check_next_step(self, total):
        step = self.open(total).step["w"]
        assert step.numpy() == pytest.approx(self.oracle.step(UPDATE["w"].numpy()), abs=1e-9)
        return step


def watched(program, watch):
    """Show each request of a program to `watch`, before the driver sees it."""
    inbox = None
    try:
        while True:
            request = program.send(inbox)
            watch(request)
            inbox = yield request
    except StopIteration as stop:
        return stop.value


def crashing(program, kind, step):
    def watch(request):
        if isinstance(request, kind) and request.step == step:
            raise CrashError

    return watched(program, watch)


def surviving(program):
    try:
        return (yield from program)
    except CrashError:
        return None


def test_a_retry_gives_the_same_step_and_counts_once(tmp_path):
    federation = Durable(tmp_path)
    for number in (0, 5):
        total = federation.total(federation.uploads(number))
        step = federation.check_next_step(total)
        shares = federation.shares(total)
        federation.restart()
        assert federation.shares(total) == shares
        assert torch.equal(federation.open(total).step["w"], step)


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize(
    "moment", [(Expect, "state"), (Send, "open"), (Send, "ready"), (Expect, "ready")]
)
def test_a_crash_at_any_stage_is_made_good(tmp_path, victim, moment):
    federation = Durable(tmp_path, servers=3)
    federation.check_next_step(federation.total(federation.uploads(0)))
    second = federation.total(federation.uploads(1))
    programs = federation.programs(second)
    programs[victim] = surviving(crashing(programs[victim], *moment))
    if moment == (Expect, "ready"):  # the others finish
        assert run_together(programs)[1] is not None
    else:
        with pytest.raises(ft.ProtocolError, match="aborted"):
            run_together(programs)
    federation.restart()
    federation.check_next_step(second)
    federation.check_next_step(federation.total(federation.uploads(2)))


def test_a_step_that_only_some_finished_counts_without_a_retry(tmp_path):
    federation = Durable(tmp_path)
    programs = federation.programs(federation.total(federation.uploads(0)))
    programs[0] = surviving(crashing(programs[0], Expect, "ready"))
    run_together(programs)
    federation.oracle.step(UPDATE["w"].numpy())
    federation.check_next_step(federation.total(federation.uploads(1)))


@pytest.mark.parametrize("steps_in_backup", [0, 1])
def test_a_store_from_a_backup_is_noticed(tmp_path, steps_in_backup):
    federation = Durable(tmp_path)
    for number in range(2):
        if number == steps_in_backup:
            shutil.copy(federation.stores[1], tmp_path / "backup")
        federation.check_next_step(federation.total(federation.uploads(number)))
    shutil.copy(tmp_path / "backup", federation.stores[1])
    federation.restart()
    with pytest.raises(ft.ProtocolError, match="state of different rounds"):
        federation.open(federation.total(federation.uploads(2)))


@pytest.mark.parametrize("restored", [False, True])
def test_an_optimiser_does_not_go_back_when_every_store_does(tmp_path, restored):
    federation = Durable(tmp_path)
    for number in range(2):
        total = federation.total(federation.uploads(number))
        federation.programs(total)  # so that the backup has the answer, and not the step
        backups = {store: store.read_bytes() * restored for store in federation.stores}
        federation.check_next_step(total)
    for store, backup in backups.items():
        store.write_bytes(backup)
    federation.restart()
    for client in federation.clients:
        federation.enrol(client)
    with pytest.raises(ft.ProtocolError, match="start a new job"):
        federation.open(federation.total(federation.uploads(2)))


def test_the_first_ticket_after_a_reboot_remembers_the_last_step(tmp_path, reboot):
    federation = Durable(tmp_path)
    backups = {store: store.read_bytes() for store in federation.stores}
    federation.check_next_step(federation.total(federation.uploads(0)))
    reboot()
    federation.restart()
    total = federation.total(federation.uploads(1))
    for store, backup in backups.items():
        store.write_bytes(backup)
    federation.restart()
    with pytest.raises(ft.ProtocolError, match="start a new job"):
        federation.open(total)


def test_an_optimiser_goes_on_from_a_backup_that_has_its_last_step(tmp_path):
    federation = Durable(tmp_path)
    federation.check_next_step(federation.total(federation.uploads(0)))
    backup = federation.stores[0].read_bytes()
    federation.programs(federation.total(federation.uploads(1)))
    federation.stores[0].write_bytes(backup)
    federation.restart()
    federation.check_next_step(federation.total(federation.uploads(2)))


def test_a_release_with_no_state_goes_on_after_a_lost_store(tmp_path):
    federation = Federation(
        UPDATE, 2, stores=[tmp_path / "0", tmp_path / "1"], release=mpc.FedAvg()
    )
    for number in range(2):
        step = federation.open(federation.total(federation.uploads(number))).step
        assert torch.equal(step["w"], UPDATE["w"])
        federation.stores[1].unlink()
        federation.restart()
        for client in federation.clients:
            federation.enrol(client)


def test_a_damaged_state_is_noticed(tmp_path):
    federation = Durable(tmp_path)
    federation.check_next_step(federation.total(federation.uploads(0)))
    database = sqlite3.connect(federation.stores[0], isolation_level=None)
    database.execute("UPDATE step_blocks SET words = zeroblob(length(words)) WHERE name = 'v'")
    database.close()
    with pytest.raises(ft.StoreError, match="damaged"):
        federation.open(federation.total(federation.uploads(1)))


def test_a_newer_attempt_stops_one_that_hangs(tmp_path):
    federation = Durable(tmp_path)
    total = federation.total(federation.uploads(0))
    programs = federation.programs(total)

    def overtake(request):
        if isinstance(request, Expect) and request.step == "seed":
            federation.check_next_step(total)

    programs[0] = watched(programs[0], overtake)
    with pytest.raises(ft.ProtocolError, match="newer release"):
        run_together(programs)
    federation.check_next_step(federation.total(federation.uploads(1)))


def test_other_totals_and_older_rounds_are_refused(tmp_path):
    federation = Durable(tmp_path)
    total = federation.total(federation.uploads(3))
    others = federation.total(federation.uploads(3)), ft.MaskedSum(total.cohort, -total.words)
    federation.open(total)
    federation.restart()
    for other in others:
        with pytest.raises(ft.ProtocolError, match="already answered"):
            federation.servers[0].release(other)
    with pytest.raises(ft.ProtocolError, match="older than round 3"):
        federation.open(federation.total(federation.uploads(2)))


@pytest.fixture
def federation():
    return Federation(UPDATE, 2, release=mpc.FedAvg())


def test_no_plain_share_leaves(federation):
    total = federation.total(federation.uploads())
    with pytest.raises(ft.ProtocolError, match="no server hands out its share"):
        federation.servers[0].share(total.cohort)
    result = federation.open(total)
    assert result.clients == 2
    assert not hasattr(result, "mean")
    assert not hasattr(result, "weight")


def test_a_plain_job_has_no_release():
    plain = Federation(UPDATE, 2)
    total = plain.total(plain.uploads())
    assert (plain.job.works_on_shares, plain.job.share_words) == (False, plain.job.words)
    assert not hasattr(plain.open(total), "step")
    for call in (lambda: deal(plain.job), lambda: plain.servers[0].release(total)):
        with pytest.raises(ft.ArgumentError, match="releases the mean"):
            call()


@pytest.mark.parametrize("position", range(7))
def test_a_damaged_sum_gives_no_step(federation, position):
    total = federation.total(federation.uploads())
    total.words[position] ^= 1 << 20
    with pytest.raises(ft.IntegrityError, match="failed its check"):
        federation.open(total)


def test_a_damaged_output_gives_no_step(federation):
    total = federation.total(federation.uploads())
    shares = federation.shares(total)
    for position in range(federation.job.share_words):
        damaged = sent(shares[1])
        damaged.words[position] ^= 1 << 62
        with pytest.raises(ft.IntegrityError, match="damaged"):
            ft.reconstruct(federation.job, total, [shares[0], damaged])
    later = federation.shares(federation.total(federation.uploads(1)))[1]
    mixed = [shares[0], dataclasses.replace(later, cohort_digest=total.cohort.digest)]
    with pytest.raises(ft.IntegrityError, match="different runs"):
        ft.reconstruct(federation.job, total, mixed)


def test_servers_with_different_totals_stop(federation):
    programs = federation.programs(federation.total(federation.uploads(0)))
    programs[1] = federation.servers[1].release(federation.total(federation.uploads(1)))
    with pytest.raises(ft.ProtocolError, match="different totals"):
        run_together(programs)


@pytest.mark.parametrize("step", ["state", "seed", "deal", "open"])
def test_a_short_message_is_refused(federation, step):
    def shorten(request):
        if isinstance(request, Send) and request.step == step:
            request.bodies.update({peer: body[:-8] for peer, body in request.bodies.items()})

    programs = federation.programs(federation.total(federation.uploads()))
    with pytest.raises(ft.ProtocolError, match="are due"):
        run_together({me: watched(program, shorten) for me, program in programs.items()})


@pytest.mark.parametrize(
    ("release", "update"),
    [
        (mpc.FedYogi(), {"w": torch.zeros(300)}),
        (mpc.Newton(), {"gradient": torch.zeros(4), "hessian": torch.eye(4)}),
    ],
    ids=["yogi", "newton"],
)
def test_servers_see_only_fresh_uniform_words_and_the_dealer_none(monkeypatch, release, update):
    federation = Federation(update, 2, release=release)
    opened, to_dealer, really_open = [], set(), session.ServerSession._open

    def recording_open(self, shares, ring):
        values = yield from really_open(self, shares, ring)
        opened.extend(value.flatten().tolist() for value in values if self.leads)
        return values

    def record(request):
        if isinstance(request, Send) and 2 in request.bodies:
            to_dealer.add(bytes(request.bodies[2]))

    monkeypatch.setattr(session, "WINDOW_BYTES", 2**14)
    monkeypatch.setattr(session.ServerSession, "_open", recording_open)
    for number in range(2):
        programs = federation.programs(federation.total(federation.uploads(number)))
        run_together({me: watched(program, record) for me, program in programs.items()})
    assert to_dealer == {b"\1", b""}
    assert [words for words in opened if not any(words)] == [[0] * 6, [0, 0]] * 2  # the checks
    words = np.concatenate([words for words in opened if any(words)])
    assert len(np.unique(words)) == len(words)
    assert np.unpackbits(words.view("u1")).reshape(-1, 64).mean(0) == pytest.approx(0.5, abs=0.03)


def test_over_tls(monkeypatch):
    monkeypatch.setattr(session, "_SLICED_BYTES", 2**10)
    monkeypatch.setattr(session, "WINDOW_BYTES", 2**16)
    update = {"w": torch.randn(500, dtype=torch.float64)}
    federation = Federation(update, 2, 3, release=RELEASE)
    total = federation.total(federation.uploads())
    *shares, _ = (party.result() for party in run_mesh(federation.programs(total), parties=4))
    expected = oracle.Optimizer(RELEASE).step(oracle.encoded_sum([update["w"]], [1]))
    step = ft.reconstruct(federation.job, total, shares).step["w"]
    assert step.numpy() == pytest.approx(expected, abs=1e-9)


def test_a_local_federation_does_not_lose_its_state_silently():
    federation = ft.LocalFederation(UPDATE, 2, min_clients=2, release=RELEASE, updates="changes")
    assert copy.deepcopy(federation).job.release == RELEASE
    federation.aggregate((index, UPDATE, 1) for index in range(2))
    with pytest.raises(ft.ArgumentError, match="optimiser's state"):
        copy.deepcopy(federation)


def test_version_1_of_an_optimisers_state(tmp_path, reboot):
    job = load(ft.Job, "release-job")
    store = shutil.copy(V1 / "release-store.sqlite", tmp_path)
    federation = Federation(vector(0.5, -2, dtype=torch.float64), 2)
    federation.job, federation.stores = job, [store] * 2
    federation.servers = [
        ft.Server(job, load(ft.Identity, f"server-{i}"), store=store) for i in (0, 1)
    ]
    federation.clients = [
        ft.Client(job, load(ft.Identity, f"client-{i}"), trust=job.servers) for i in (0, 1)
    ]
    first = federation.open(load(ft.MaskedSum, "release-round-0-sum")).step["w"]
    assert first.tolist() == [0.9801359055563807, -0.9950019249226898]
    second = federation.open(federation.total(federation.uploads(1))).step["w"]
    assert second.tolist() == pytest.approx([1.328, -1.342], abs=0.01)  # it has noise
