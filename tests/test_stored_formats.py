"""Files in each stored format's version, which every later release must open whole.

The identities among them were made for this test, and protect nothing.
"""

import dataclasses
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import falkor_torch as ft
from falkor_torch import mpc
from tests.inputs import RANDOM_OPS

V1 = Path(__file__).parent / "stored" / "v1"


def load(kind, name):
    return kind.from_bytes((V1 / name).read_bytes())


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("job", "48900a8307bd201d6b46bda4c5b36d3b3f989be4368fa642caf2709281e9c9a9"),
        ("release-job", "ea8f4de7b13dec9ab5e33118a7f8def984174b5d9852d3711c7abb2cefd7608c"),
        ("deployment/job", "5100e225cebc6a389fc2bb7570556dab458950460d38fc89deca7a733b1fea42"),
        ("small-tau-job", "a644f181a5011b54d0696eda3e684f9086880fcb45665c6bc5cdb62743aefb95"),
    ],
)
def test_a_version_1_job_keeps_its_bytes_and_digest(name, digest):
    job = pickle.loads(pickle.dumps(load(ft.Job, name)))
    assert (job.version, job.updates, job.digest.hex()) == (1, "changes", digest)
    assert job.to_bytes() == (V1 / name).read_bytes()


def test_a_job_keeps_its_digest_when_an_option_gains_an_argument(monkeypatch):
    servers = [ft.Identity.generate().public for _ in range(2)]
    terms = {"min_clients": 2, "release": mpc.FedAdam(), "updates": "models"}
    jobs = [ft.Job({"w": torch.zeros(3)}, servers, **terms), load(ft.Job, "release-job")]
    later = dataclasses.make_dataclass(
        "Renamed", [("decay", float, 0.0)], bases=(mpc.FedAdam,), frozen=True, kw_only=True
    )
    with monkeypatch.context() as patch:
        patch.setitem(mpc.RELEASES, "FedAdam", later)
        for job in jobs:
            reopened = ft.Job.from_bytes(job.to_bytes())
            assert (reopened.digest, reopened.release.decay) == (job.digest, 0)
        newer = ft.Job({"w": torch.zeros(3)}, servers, **{**terms, "release": later(decay=0.1)})
    with pytest.raises(ft.ProtocolError, match="upgrade"):
        ft.Job.from_bytes(newer.to_bytes())


def test_a_version_1_store_goes_on(tmp_path, reboot):
    job, total = load(ft.Job, "job"), load(ft.MaskedSum, "round-0-sum")
    identities = [load(ft.Identity, f"server-{index}") for index in range(2)]
    assert load(ft.PublicIdentity, "server-0-public") == identities[0].public
    store = shutil.copy(V1 / "store.sqlite", tmp_path)
    servers = [ft.Server(job, identity, store=store) for identity in identities]

    def finish(total):
        return ft.reconstruct(job, total, [server.share(total.cohort) for server in servers]).mean

    def new_total(round_):
        funnel = ft.Funnel(round_)
        for index in range(2):
            client = ft.Client(job, load(ft.Identity, f"client-{index}"), trust=job.servers)
            funnel.add(client.mask(funnel.round, mean))
        return funnel.close()

    mean = {"w": torch.tensor([0.5, -2]), "n": torch.tensor(7)}
    with pytest.raises(ft.ProtocolError, match="already answered"):
        finish(new_total(ft.Round(job, total.cohort.round)))
    with pytest.raises(ft.ProtocolError, match="already answered"):
        servers[0].finish_old_round(0)
    assert finish(total)["w"].tolist() == [1.5, -3]
    assert finish(new_total(job.round(1, tickets=[s.ticket(1) for s in servers])))["n"] == 7

    old = ft.Round(job, dataclasses.replace(total.cohort.round, number=2))
    first, second = new_total(old), new_total(old)
    servers[0].finish_old_round(3)
    with pytest.raises(ft.ProtocolError, match=r"finish_old_round\(2\)"):
        finish(first)
    for server in servers:
        server.finish_old_round(2)
    assert finish(first)["n"] == 7
    shutil.copy(V1 / "store.sqlite", tmp_path / "backup")
    restored = ft.Server(job, identities[0], store=tmp_path / "backup")
    restored.finish_old_round(2)
    with pytest.raises(ft.ProtocolError, match="already answered"):
        restored.share(second.cohort)


def test_a_version_1_store_that_was_damaged_is_not_migrated(tmp_path):
    data = (V1 / "store.sqlite").read_bytes()
    client = load(ft.Identity, "client-0").id
    (tmp_path / "store").write_bytes(data.replace(client, client[::-1], 1))
    with pytest.raises(ft.StoreError, match="damaged"):
        ft.Server(load(ft.Job, "job"), load(ft.Identity, "server-0"), store=tmp_path / "store")


def test_version_1_answers_keep_their_noise(tmp_path, reboot):
    """Server 0 had no store, so its answer is in its identity."""
    job, cohort = load(ft.Job, "noisy/job"), load(ft.Cohort, "noisy/cohort")
    store = shutil.copy(V1 / "noisy/store.sqlite", tmp_path)
    identities = [load(ft.Identity, f"noisy/server-{index}") for index in range(2)]
    servers = [
        ft.Server(job, ft.Identity.from_bytes(i.to_bytes()), store=store) for i in identities
    ]
    servers[0].enrol(*(load(ft.Enrolment, f"noisy/enrolment-{index}") for index in range(3)))
    for server in servers:
        with pytest.raises(ft.ProtocolError, match="already answered"):
            server.share(ft.Cohort(cohort.round, cohort.members[32:]))
        assert server.share(cohort) == load(ft.Share, f"noisy/share-{server.index}")
        assert server.epsilon(1e-5) == job.privacy.epsilon(1, 1e-5)


def test_version_1_revocations_move_to_the_roster(tmp_path):
    folder = shutil.copytree(V1 / "deployment", tmp_path / "deployment")
    job, revoked = load(ft.Job, "deployment/job"), load(ft.Identity, "deployment/client-3.key")
    identity, roster = load(ft.Identity, "deployment/server-0.key"), folder / "server-0.roster"
    assert (
        len(ft.Server(job, identity, store=folder / "server-0.store", roster=roster).enrolled())
        == 3
    )
    with pytest.raises(ft.ProtocolError, match="revoked"):
        ft.Server(job, identity, store=folder / "new", roster=roster).enrol(
            ft.Client(job, revoked, trust=job.servers).enrolments()[0]
        )


def test_pickles_of_version_1():
    key, federation = pickle.loads((V1 / "noisy/objects.pickle").read_bytes())
    assert (key, key.signed) == (load(ft.Identity, "server-0").public, False)
    assert federation.aggregate((i, {"w": torch.ones(2)}, 1) for i in range(2)).clients == 2
    assert federation.epsilon(1e-5) == federation.job.privacy.epsilon(2, 1e-5)


def test_version_1_of_a_generator_draws_what_it_drew():
    expected = json.loads((V1 / "generator-draws.json").read_text())
    pickled = pickle.loads((V1 / "generator.pickle").read_bytes())
    restored = ft.secure_generator(bytes(32))
    restored.set_state(torch.tensor(list((V1 / "generator").read_bytes()), dtype=torch.uint8))
    for generator in (pickled, restored):
        for name, values in expected.items():
            found = RANDOM_OPS[name](torch.zeros(1, 4), generator).flatten().tolist()
            assert found == pytest.approx(values, rel=1e-6), name
