"""Files in each stored format's version, which every later release must open whole.

The identities among them were made for this test, and protect nothing.
"""

import shutil
from pathlib import Path

import pytest
import torch

import falkor_torch as ft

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
            client = ft.Client(job, load(ft.Identity, f"client-{index}"))
            funnel.add(client.mask(funnel.round, mean))
        return funnel.close()

    mean = {"w": torch.tensor([0.5, -2]), "n": torch.tensor(7)}
    with pytest.raises(ft.ProtocolError, match="already answered"):
        finish(new_total(0))
    assert finish(total)["w"].tolist() == [1.5, -3]
    assert finish(new_total(1))["n"] == 7
