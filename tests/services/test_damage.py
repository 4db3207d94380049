"""Damage to a funnel's store is a `StoreError` that names the cure, or changes nothing."""

import contextlib
import re
import shutil

import pytest
import torch
from falkor_torch.services.ledger import Ledger
from falkor_torch.services.tensors import context_of

import falkor_torch as ft
from falkor_torch.services.funnel.kept_enrolments import KeptEnrolments
from falkor_torch.services.messages import Phase, Places, Plan
from testbed.cluster import Cluster
from tests.services.parties import MODEL, alter_replies, assert_mean_of, eventually, flip, take_part

CURES = "delete the folder|open another|upgrade it|name a new"


def test_a_damaged_model_or_result_is_never_handed_out(deploy, tmp_path, monkeypatch):
    cluster, clients = deploy(2)
    model, result = tmp_path / "root.store/model", tmp_path / "root.store/result"
    cluster.coordinator.open_round(MODEL, deadline=600)
    flip(model, -9)
    with pytest.raises(ft.StoreError, match=r"model is damaged; .* open another"):
        clients[0].next_round()
    flip(model, -9)
    take_part(clients, [0, 1])
    assert_mean_of(cluster.coordinator.result(), [0, 1])
    with monkeypatch.context() as patch:
        alter_replies(patch, "/result")
        with pytest.raises(ft.StoreError, match="result of round 0 is damaged; open another"):
            cluster.coordinator.result()
    cluster.kill("root")
    flip(result, -99)
    cluster.start("root")
    with pytest.raises(ft.StoreError, match=r"result is damaged; .* open another"):
        cluster.coordinator.result()
    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, [0, 1])
    assert_mean_of(cluster.coordinator.result(), [0, 1])


def test_the_root_waits_for_a_model_that_it_cannot_read_and_fails_a_damaged_one(deploy, tmp_path):
    cluster, clients = deploy(2, updates="models")
    model = tmp_path / "root.store/model"
    cluster.coordinator.open_round(MODEL, deadline=600)
    rounds = [client.next_round() for client in clients]
    away = model.rename(tmp_path / "away")
    for client, round_ in zip(clients, rounds, strict=True):
        assert client.submit(round_, MODEL)
    eventually(lambda: "cannot read" in cluster.coordinator.status().detail)
    flip(away, 500)
    away.rename(model)
    with pytest.raises(ft.ProtocolError, match=r"round 0 failed: .*model is damaged"):
        cluster.coordinator.result(timeout=60)


@pytest.fixture
def job(tmp_path):
    return Cluster(tmp_path, {"w": torch.zeros(3)}, 0, max_clients=5).job


def contents(folder, job):
    with contextlib.closing(Ledger(folder, job, job.coordinator.id)) as ledger:
        with ledger.open_model(0) as model, ledger.open_result(0, None)[0] as result:
            files = model.read(), result.read()
        return ledger.plan, ledger.phase, ledger.abstentions, ledger.total(), files


@pytest.mark.parametrize("name", ["model", "result", "sum-1", "funnel.sqlite"])
def test_any_damage_to_any_file(job, tmp_path, name):
    good, copy = tmp_path / "good", tmp_path / "copy"
    plan = Plan(number=0, context=context_of(b"model"), tickets=[bytes(16)] * 2)
    round_ = plan.round_of(job)
    with contextlib.closing(Ledger(good, job, job.coordinator.id)) as ledger:
        ledger.begin(plan, b"model")
        ledger.add([ft.Client(job).mask(round_, {"w": torch.ones(3)}, n) for n in range(3)])
        ledger.enter(Phase.SEALED)
        ledger.publish([b"res", b"ult"])
    expected, data = contents(good, job), (good / name).read_bytes()
    shutil.copytree(good, copy)

    for remains in (data[: len(data) // 2], b"", None):
        (copy / name).unlink()
        if remains is not None:
            (copy / name).write_bytes(remains)
        with pytest.raises(ft.StoreError, match=CURES):
            contents(copy, job)

    used = [at for at, byte in enumerate(data) if byte]
    for at in used[:: 1 + len(used) // 150]:
        (copy / name).write_bytes(data)
        flip(copy / name, at)
        try:
            found = contents(copy, job)
        except ft.StoreError as error:
            found = expected if re.search(CURES, str(error)) else error
        assert found == expected


def test_a_delayed_request_for_places_undoes_no_later_one(job, tmp_path):
    with contextlib.closing(Ledger(tmp_path / "store", job, job.coordinator.id)) as ledger:
        ledger.begin(Plan(number=0), b"model")
        asked = [(b"a", 0, 4), (b"a", 0, 1), (b"b", 0, 3), (b"a", 1, 2), (b"b", 1, 4)]
        given = [ledger.allot(0, leaf, Places(serial=s, count=n)).count for leaf, s, n in asked]
    assert given == [4, None, 1, 2, 3]


def test_kept_enrolments_that_cannot_be_replaced(tmp_path):
    (tmp_path / "enrolments.sqlite").mkdir()
    with pytest.raises(ft.StoreError, match=r"cannot replace .*; delete it"):
        KeptEnrolments(tmp_path)
