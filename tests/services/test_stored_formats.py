"""A funnel's folder in each version, which every later release must open whole."""

import contextlib
import shutil

import pytest

import falkor_torch as ft
from falkor_torch.services.ledger import Ledger
from falkor_torch.services.notices import Phase, Places
from falkor_torch.services.tensors import Model, Published
from tests.test_stored_formats import V1, load


def test_version_1(tmp_path):
    job, store = load(ft.Job, "job"), shutil.copy(V1 / "store.sqlite", tmp_path)
    folder = shutil.copytree(V1 / "funnel", tmp_path / "funnel")
    with contextlib.closing(Ledger(folder, job, b"root")) as ledger:
        assert (ledger.plan.number, ledger.phase, ledger.children) == (5, Phase.SEALED, {b"leaf"})
        total = ledger.total()
        with ledger.open_model(5) as model, ledger.open_result(4, None)[0] as result:
            stored = Model.from_bytes(model.read()), Published.from_bytes(result.read())
        # Its one leaf may have filled the round, and keeps those places.
        assert ledger.allot(5, b"other", Places(serial=0, count=1)).count == 0
    with contextlib.closing(Ledger(folder, job, b"root")) as ledger:
        assert ledger.total() == total
    assert total.cohort.clients == list(ledger.plan.clients)
    identities = [load(ft.Identity, f"server-{index}") for index in range(2)]
    shares = [ft.Server(job, each, store=store).share(total.cohort) for each in identities]
    for state in (
        ft.reconstruct(job, total, shares).mean,
        stored[0].state,
        stored[1].result.mean,
    ):
        assert state["w"].tolist() == [0.5, -2]


@pytest.mark.parametrize(("old", "new"), [(b"sealed", b"sfaled"), (b'"number"', b"'number'")])
def test_version_1_damaged_before_its_upgrade(tmp_path, old, new):
    folder = shutil.copytree(V1 / "funnel", tmp_path / "funnel")
    database = folder / "funnel.sqlite"
    database.write_bytes(database.read_bytes().replace(old, new))
    with pytest.raises(ft.StoreError, match="damaged; delete the folder"):
        Ledger(folder, load(ft.Job, "job"), b"root")
