"""A funnel's folder in each version, which every later release must open whole."""

import contextlib
import shutil

import falkor_torch as ft
from falkor_torch.services.ledger import Ledger
from falkor_torch.services.notices import Phase
from falkor_torch.services.tensors import Model, Published
from tests.test_stored_formats import V1, load


def test_version_1(tmp_path):
    job, store = load(ft.Job, "job"), shutil.copy(V1 / "store.sqlite", tmp_path)
    folder = shutil.copytree(V1 / "funnel", tmp_path / "funnel")
    with contextlib.closing(Ledger(folder, job, b"root")) as ledger:
        assert (ledger.plan.number, ledger.phase, ledger.children) == (5, Phase.SEALED, {b"leaf"})
        total = ledger.total()
    assert total.cohort.clients == list(ledger.plan.clients)
    identities = [load(ft.Identity, f"server-{index}") for index in range(2)]
    shares = [ft.Server(job, each, store=store).share(total.cohort) for each in identities]
    for state in (
        ft.reconstruct(job, total, shares).mean,
        Model.from_bytes(ledger.model_file.read_bytes()).state,
        Published.from_bytes(ledger.result_file.read_bytes()).result.mean,
    ):
        assert state["w"].tolist() == [0.5, -2]
