"""Damage to a funnel's store is a `StoreError` that names the cure, or changes nothing."""

import asyncio
import re
import shutil
from hashlib import sha256

import pytest
import torch

import falkor_torch as ft
from falkor_torch.services.funnel.checked_files import CheckedFiles
from falkor_torch.services.funnel.events import Abstained, Moved, Published
from falkor_torch.services.funnel.kept_enrolments import KeptEnrolments
from falkor_torch.services.messages import Phase, Plan
from testbed.cluster import Cluster
from tests.services.parties import (
    MODEL,
    alter_replies,
    assert_mean_of,
    eventually,
    flip,
    opened,
    staged,
    take_part,
    total_of,
)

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
    async def read(path, digest):
        return bytes((await CheckedFiles().open(path, digest, "open another")).view())

    with opened(folder, job, job.coordinator.id) as (store, state):
        checked = (
            (store.model_file, state.plan.context),
            (store.result_file, state.published.digest),
        )
        files = [asyncio.run(read(*each)) for each in checked]
        return state.plan, state.phase, state.abstentions, total_of(store, state), files


@pytest.mark.parametrize("name", ["model", "result", "sum-1", "funnel.sqlite"])
def test_any_damage_to_any_file(job, tmp_path, name):
    good, copy = tmp_path / "good", tmp_path / "copy"
    plan = Plan(number=0, context=sha256(b"model").digest(), tickets=[bytes(16)] * 2)
    uploads = [ft.Client(job).mask(plan.round_of(job), {"w": torch.ones(3)}) for _ in range(2)]
    with opened(good, job, job.coordinator.id) as (store, state):
        (store.incoming / f"it-{plan.context.hex()}").write_bytes(b"model")
        store.write(state.open(plan))
        store.write([Abstained(bytes(16), bytes(16)), *(staged(store, each) for each in uploads)])
        store.draft_result.write_bytes(b"result")
        store.write([Moved(Phase.SEALED), Published(0, digest=sha256(b"result").digest())])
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


def test_kept_enrolments_that_cannot_be_replaced(tmp_path):
    (tmp_path / "enrolments.sqlite").mkdir()
    with pytest.raises(ft.StoreError, match=r"cannot replace .*; delete it"):
        KeptEnrolments(tmp_path)
