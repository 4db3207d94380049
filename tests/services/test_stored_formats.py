"""A funnel's folder in each version, which every later release must open whole."""

import contextlib
import shutil
from pathlib import Path

import pytest
import torch

import falkor_torch as ft
from falkor_torch.services import Coordinator, RemoteClient
from falkor_torch.services.funnel.events import Allotted
from falkor_torch.services.funnel.store import FunnelStore
from falkor_torch.services.messages import Phase
from falkor_torch.services.tensor_files import ModelHead, ResultHead, TensorFile, digest_of
from falkor_torch.storage.blobs import FileBlob
from testbed.cluster import free_port, start_service
from tests.services.parties import eventually, opened, total_of
from tests.services.test_files import falkor
from tests.test_stored_formats import V1, load


def test_version_1(tmp_path, reboot):
    job, store = load(ft.Job, "job"), shutil.copy(V1 / "store.sqlite", tmp_path)
    folder = shutil.copytree(V1 / "funnel", tmp_path / "funnel")
    with opened(folder, job, b"root") as (funnel, state):
        assert (state.plan.number, state.phase, state.handed_in) == (5, Phase.SEALED, {b"leaf"})
        total = total_of(funnel, state)
        model = TensorFile.open(ModelHead, FileBlob.open(funnel.model_file))
        result = TensorFile.open(ResultHead, FileBlob.open(funnel.result_file))
        assert digest_of(model.blob) == state.plan.context
        assert (result.head.number, digest_of(result.blob)) == (4, state.published.digest)
        # Its one leaf may have filled the round, and keeps those places.
        assert [each.places for each in funnel.history if isinstance(each, Allotted)] == [
            job.max_clients
        ]
    with opened(folder, job, b"root") as (funnel, state):
        assert total_of(funnel, state) == total
    assert total.cohort.clients == list(state.plan.clients)
    identities = [load(ft.Identity, f"server-{index}") for index in range(2)]
    servers = [ft.Server(job, each, store=store) for each in identities]
    for server in servers:
        server.finish_old_round(5)
    shares = [server.share(total.cohort) for server in servers]
    for state in (
        ft.reconstruct(job, total, shares).mean,
        model.state_dict(),
        result.head.result(result.state_dict()).mean,
    ):
        assert state["w"].tolist() == [0.5, -2]


@pytest.mark.parametrize(("old", "new"), [(b"sealed", b"sfaled"), (b'"number"', b"'number'")])
def test_version_1_damaged_before_its_upgrade(tmp_path, old, new):
    folder = shutil.copytree(V1 / "funnel", tmp_path / "funnel")
    database = folder / "funnel.sqlite"
    database.write_bytes(database.read_bytes().replace(old, new))
    with pytest.raises(ft.StoreError, match="damaged; delete the folder"):
        FunnelStore(folder, load(ft.Job, "job"), b"root")


def test_a_version_1_deployment_finishes_its_open_round_and_goes_on(tmp_path, monkeypatch):
    """It has privacy with no budget. Round 0 is done, and two clients have uploaded to round 1."""
    monkeypatch.chdir(shutil.copytree(V1 / "deployment", tmp_path / "deployment"))
    for key in Path().glob("*.key"):
        key.chmod(0o600)
    servers = ["server-0", "server-1"]
    addresses = {name: f"127.0.0.1:{free_port()}" for name in [*servers, "root"]}
    for name, address in addresses.items():
        own = f'roster = "{name}.roster"'
        if name == "root":
            own = f"servers = {[addresses[each] for each in servers]}"
        lines = f'job = "job"\nidentity = "{name}.key"\nstore = "{name}.store"\n'
        Path(f"{name}.toml").write_text(f'{lines}listen = "{address}"\n{own}')
    root, terms = addresses["root"], {"epsilon": 1e8, "delta": 1e-5}
    trust = [f"{name}.pub" for name in servers]
    for given, cause in [(terms, "trust="), ({"trust": trust}, "epsilon=")]:
        with pytest.raises(ft.ArgumentError, match=cause):
            RemoteClient("job", "client-0.key", root, **given)
    assert falkor("show server-0.pub").strip() in falkor("show job")
    assert falkor("pubkey server-0.key new.pub") == falkor("show server-0.key")
    trust[0] = "new.pub"

    with contextlib.ExitStack() as stack:
        for name in addresses:
            stack.callback(start_service(Path(name).absolute()).kill)
        coordinator = Coordinator("job", "root.key", root)
        assert coordinator.result(0).mean["w"].tolist() == [2.000297784805298, -4.000192642211914]
        eventually(
            lambda: coordinator.close_round() or "finish-round" in coordinator.status().detail
        )
        for name in servers:
            falkor(f"finish-round {name}.toml 1")
        mean = coordinator.result(1, timeout=60).mean["w"]
        assert mean.tolist() == pytest.approx([1.5, -3], abs=0.01)

        assert len(coordinator.enrolled()) == 3
        coordinator.open_round({"w": torch.ones(2)}, deadline=600)
        for index in range(3):
            client = RemoteClient("job", f"client-{index}.key", root, trust=trust, **terms)
            assert client.submit(
                client.next_round(timeout=60), {"w": torch.full((2,), 1.0 * index)}
            )
        assert coordinator.result(timeout=60).mean["w"].tolist() == pytest.approx([1, 1], abs=0.01)
