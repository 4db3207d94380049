"""Files in each stored format's version, which every later release must open whole.

The identities among them were made for this test, and protect nothing.
"""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import falkor_torch as ft
from tests.inputs import RANDOM_OPS

V1 = Path(__file__).parent / "stored" / "v1"


def load(kind, name):
    return kind.from_bytes((V1 / name).read_bytes())


def test_version_1(tmp_path):
    job, total = load(ft.Job, "job"), load(ft.MaskedSum, "round-0-sum")
    identities = [load(ft.Identity, f"server-{index}") for index in range(2)]
    assert load(ft.PublicIdentity, "server-0-public") == identities[0].public
    store = shutil.copy(V1 / "store.sqlite", tmp_path)
    servers = [ft.Server(job, identity, store=store) for identity in identities]

    def finish(total):
        return ft.reconstruct(job, total, [server.share(total.cohort) for server in servers]).mean

    def new_total(number):
        funnel = ft.Funnel(job.round(number))
        for index in range(2):
            client = ft.Client(job, load(ft.Identity, f"client-{index}"), trust=job.servers)
            funnel.add(client.mask(funnel.round, mean))
        return funnel.close()

    mean = {"w": torch.tensor([0.5, -2]), "n": torch.tensor(7)}
    with pytest.raises(ft.ProtocolError, match="already answered"):
        finish(new_total(0))
    assert finish(total)["w"].tolist() == [1.5, -3]
    assert finish(new_total(1))["n"] == 7


def test_version_1_of_a_generator_draws_what_it_drew():
    expected = json.loads((V1 / "generator-draws.json").read_text())
    pickled = pickle.loads((V1 / "generator.pickle").read_bytes())
    restored = ft.secure_generator(bytes(32))
    restored.set_state(torch.tensor(list((V1 / "generator").read_bytes()), dtype=torch.uint8))
    for generator in (pickled, restored):
        for name, values in expected.items():
            found = RANDOM_OPS[name](torch.zeros(1, 4), generator).flatten().tolist()
            assert found == pytest.approx(values, rel=1e-6), name
