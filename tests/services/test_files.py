"""Keys, jobs, configs and a funnel's store."""

import contextlib
import io
import os
import threading
import types

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import falkor_torch as ft
from falkor_torch import cli, mpc
from falkor_torch.services.config import FunnelConfig, ServerConfig
from falkor_torch.services.funnel.store import FunnelStore
from falkor_torch.services.messages import Plan
from falkor_torch.storage import files, space
from testbed.cluster import Cluster
from tests.services.parties import MODEL, opened, staged, total_of, upload_of


def falkor(command, code=0):
    done = CliRunner().invoke(cli.main, command.split(), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.output


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Files alone: nothing is started."""
    monkeypatch.chdir(tmp_path)
    return Cluster(tmp_path, MODEL, 2, tree={"leaf": "root"})


def test_keygen_writes_a_private_file_and_never_replaces_one(cluster, tmp_path):
    printed = falkor("keygen new")
    assert printed.strip() == files.load(ft.Identity, "new.key").id.hex()
    assert printed == falkor("show new.pub") == falkor("show new.key")
    assert (tmp_path / "new.key").stat().st_mode & 0o777 == 0o600
    os.remove("new.pub")
    assert "never replaced" in falkor("keygen new", 1)
    assert "cannot write" in falkor("keygen nowhere/new", 1)
    os.chmod("new.key", 0o644)
    assert "chmod 600" in falkor("show new.key", 1)


def test_job_new(cluster):
    safetensors.torch.save_file({"b": torch.ones(2, 3).bfloat16(), "a": torch.tensor(1)}, "model")
    command = "job new {} --model model --server server-0.pub --server server-1.pub "
    command += "--coordinator root.pub --funnel leaf.pub --min-clients 3"
    assert falkor(command.format("a") + " --compact 4 100") == falkor("show a")
    job = files.load(ft.Job, "a")
    assert (job.servers, job.funnels, job.min_clients) == (
        cluster.job.servers,
        cluster.job.funnels,
        3,
    )
    assert job.encoding == ft.Encoding.compact(bound=4, max_weight=100)
    assert ("b", (2, 3), torch.bfloat16) in job.layout.entries
    assert "never replaced" in falkor(command.format("a"), 1)
    for old, new, cause in [
        ("model model", "model job", "not a safetensors file"),
        (
            "server-1.pub",
            "server-1.key",
            "server-1.key: expected a message of kind 'public identity'",
        ),
        ("server-1.pub", "server-0.pub", "repeats a key"),
    ]:
        assert cause in falkor(command.format("b").replace(old, new), 1)


def test_job_new_with_noise_and_a_release(cluster):
    safetensors.torch.save_file({"w": torch.ones(2), "mean": torch.ones(2)}, "model")
    command = "job new a --model model --server server-0.pub --server server-1.pub --min-clients 3 "
    command += "--coordinator root.pub --privacy 1 0.5 --release FedAdam"
    assert "go together" in falkor(command, 2)
    assert "--updates models" in falkor(f"{command} --dealer leaf.pub", 2)
    command += " --updates models"
    assert "needs --rounds" in falkor(f"{command} --dealer leaf.pub", 2)
    command += " --rounds 7"
    assert "an operator of its own" in falkor(f"{command} --dealer server-0.pub", 1)
    command += " --dealer leaf.pub --set"
    assert "FedAdam takes lr" in falkor(f"{command} rate=1", 2)
    assert "as JSON" in falkor(f"{command} lr=0,1", 2)
    assert "lr" in falkor(f'{command} lr="x"', 1)
    falkor(f'{command} lr=0.25 --set buffers=["mean"]')
    job = files.load(ft.Job, "a")
    assert job.release == mpc.FedAdam(lr=0.25, buffers=["mean"])
    assert job.privacy == ft.Privacy(clip_norm=1, noise_multiplier=0.5, rounds=7)
    falkor(
        command.replace("new a", "new b").replace("--privacy 1 0.5", "--budget 1 3 1e-5") + " lr=1"
    )
    job = files.load(ft.Job, "b")
    assert (job.updates, job.privacy.epsilon(7, 1e-5)) == ("models", pytest.approx(3))


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("server-0", "roster =", "rooster =", "'roster' is missing; 'rooster' is unknown"),
        ("server-0", '"job"', "job", "not valid TOML.*line 2"),
        ("server-0", '"job"', '"nothing"', "'job': cannot read .*nothing"),
        ("server-0", '"job"', "7", "'job': give a path"),
        ("server-0", "server-0.key", "root.key", "'identity'.* not one of the job's servers"),
        ("server-0", '"127.0.0.1', '"http://127.0.0.1', "'listen'.*no plain http"),
        ("server-0", "listen", 'device = "tpu"\nlisten', "'device'"),
        (
            "server-0",
            "listen",
            "limits.memory = 1\nlisten",
            "'limits.memory' is unknown.*memory_mb",
        ),
        ("server-0", "listen", "limits.memory_mb = 0\nlisten", "'limits': memory_mb must be"),
        ("root", '["', '["a:1", "', "'servers' must have the addresses of the job's 2"),
        ("root", "root.key", "leaf.key", "'identity'.* not the job's coordinator"),
        ("root", "listen", 'patience_seconds = "1"\nlisten', "'patience_seconds'"),
        ("leaf", "root.pub", "server-0.pub", "'parent_key' must be"),
        ("leaf", 'listen = "127.0.0.1', 'listen = "0.0.0.0', "'address' must say"),
    ],
)
def test_a_mistake_names_the_file_and_the_field(cluster, tmp_path, name, old, new, cause):
    path = tmp_path / f"{name}.toml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ft.ArgumentError, match=f"{name}.toml.*{cause}"):
        (ServerConfig if name == "server-0" else FunnelConfig).read(path)


def test_a_config_from_windows_means_the_same_from_any_folder(cluster, tmp_path, monkeypatch):
    path = tmp_path / "server-0.toml"
    clean = ServerConfig.read(path)
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    monkeypatch.chdir("/")
    assert ServerConfig.read(path) == clean
    assert clean.store == tmp_path / "server-0.store"


def test_any_fields_make_a_config_or_a_clear_error(cluster, tmp_path):
    path = tmp_path / "leaf.toml"
    lines = path.read_text().splitlines()
    values = st.sampled_from(
        ['""', '"."', "-1", "nan", "true", "[]", "[1]", "{a = 1}", "2027-01-01"]
    )

    @given(st.sampled_from([*FunnelConfig.model_fields, "limits.connections"]), values)
    def check(field, value):
        kept = [line for line in lines if not line.startswith(f"{field} ")]
        path.write_text("\n".join([*kept, f"{field} = {value}"]))
        with contextlib.suppress(ft.ArgumentError):
            assert FunnelConfig.read(path).job == cluster.job

    check()


def test_a_funnels_store_is_its_own_and_is_checked(cluster, tmp_path):
    folder, me, upload = tmp_path / "store", b"me", upload_of(cluster, 0)
    terms = {"context": upload.round.context, "model_hash": upload.round.model_hash}
    with opened(folder, cluster.job, me) as (store, state):
        store.write(state.open(Plan(number=0, tickets=[bytes(16)] * 2, **terms)))
        store.write([staged(store, upload)])
        with pytest.raises(ft.StoreError, match="another funnel is using"):
            FunnelStore(folder, cluster.job, me)
    with pytest.raises(ft.StoreError, match="another job or funnel"):
        FunnelStore(folder, cluster.job, b"other")
    with opened(folder, cluster.job, me) as (store, state):
        assert torch.equal(total_of(store, state).words, upload.words)
    os.truncate(folder / "sum-1", 80)
    with pytest.raises(ft.StoreError, match="sum-1 is damaged"):
        FunnelStore(folder, cluster.job, me)


def test_a_huge_file_that_cannot_be_opened_is_still_discarded(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("too many open files")

    path = tmp_path / "upload"
    path.write_bytes(b"words")
    monkeypatch.setattr(space, "_HUGE_BYTES", 0)
    monkeypatch.setattr(type(path), "open", refuse)
    space.discard_without_waiting([path])
    assert not path.exists()


def test_blocks_that_are_still_being_freed_count_as_usable(tmp_path, monkeypatch):
    may_close = threading.Event()

    class SlowToFree(io.BytesIO):
        def close(self):
            may_close.wait()

    path = tmp_path / "upload"
    path.write_bytes(os.urandom(2**16))
    held, others = path.stat().st_blocks * 512, set(threading.enumerate())
    monkeypatch.setattr(space, "_HUGE_BYTES", 0)
    monkeypatch.setattr(type(path), "open", lambda *_: SlowToFree())
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=7))
    space.discard_without_waiting([path])
    during = space.usable_space(tmp_path, [])
    may_close.set()
    for thread in set(threading.enumerate()) - others:
        thread.join()
    assert (during, space.usable_space(tmp_path, [])) == (7 + held, 7)
