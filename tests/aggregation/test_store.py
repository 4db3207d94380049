import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import falkor_torch as ft
from tests.aggregation.federation import Federation, sent, vector
from tests.aggregation.test_server import cohorts

# Answers the cohort in a file, says so, and waits to be killed.
SERVER = """
import pathlib, sys, falkor_torch as ft
folder, cohort = map(pathlib.Path, sys.argv[1:])
job = ft.Job.from_bytes((folder / "job").read_bytes())
identity = ft.Identity.from_bytes((folder / "identity").read_bytes())
server = ft.Server(job, identity, store=folder / "store")
try:
    server.share(ft.Cohort.from_bytes(cohort.read_bytes()))
    print("answered", flush=True)
except ft.ProtocolError:
    print("refused", flush=True)
input()
"""


@pytest.fixture
def federation(tmp_path):
    return Federation(vector(0.5, 1, -2), stores=[tmp_path / "store"] * 2)


def restart(federation, store):
    return ft.Server(sent(federation.job), sent(federation.identities[0]), store=store)


def test_enrolments_and_answers_survive_a_restart(federation, tmp_path):
    three, two = cohorts(federation)
    share = federation.servers[0].share(three)
    federation.servers[0].close()
    with restart(federation, str(tmp_path / "store")) as server:
        with pytest.raises(ft.ProtocolError, match="already answered"):
            server.share(two)
        assert server.share(three) == share


def test_of_two_processes_one_answers_and_killing_them_loses_nothing(federation, tmp_path):
    (tmp_path / "job").write_bytes(federation.job.to_bytes())
    (tmp_path / "identity").write_bytes(federation.identities[0].to_bytes())
    requests, processes = cohorts(federation), []
    for index, cohort in enumerate(requests):
        (tmp_path / f"cohort{index}").write_bytes(cohort.to_bytes())
        command = [sys.executable, "-c", SERVER, tmp_path, tmp_path / f"cohort{index}"]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    outcomes = [process.stdout.readline().strip() for process in processes]
    for process in processes:
        process.send_signal(signal.SIGKILL)
        process.communicate()
    assert sorted(outcomes) == [b"answered", b"refused"]
    with pytest.raises(ft.ProtocolError, match="already answered"):
        restart(federation, tmp_path / "store").share(requests[outcomes.index(b"refused")])


def test_servers_and_jobs_may_share_a_file(federation, tmp_path):
    other = Federation(vector(4), stores=[tmp_path / "store"] * 2)
    for each in (federation, other):
        mean = each.open(each.total(each.uploads())).mean
        assert mean["w"].tolist() == each.template["w"].tolist()


def test_enrolments_are_read_in_pieces_and_from_other_servers(federation, tmp_path, monkeypatch):
    monkeypatch.setattr("falkor_torch.aggregation.store._ROWS_A_READ", 3)
    reader = restart(federation, tmp_path / "store")
    federation.enrol(late := ft.Client(federation.job))
    assert set(reader.enrolled()) == {client.id for client in [*federation.clients, late]}


def test_a_backup_may_be_put_back_under_a_running_server(federation, tmp_path):
    backup, server = (tmp_path / "store").read_bytes(), federation.servers[0]
    federation.enrol(ft.Client(federation.job))
    assert len(server.enrolled()) == 5
    (tmp_path / "store").write_bytes(backup)
    assert len(server.enrolled()) == 4


def test_only_its_owner_can_read_it(federation, tmp_path):
    (tmp_path / "made empty").touch(0o644)
    restart(federation, tmp_path / "made empty")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_no_answer_leaves_if_it_cannot_be_recorded(federation, tmp_path):
    (tmp_path / "store").unlink()
    with pytest.raises(ft.StoreError, match="start the server again"):
        federation.servers[0].share(cohorts(federation)[0])


def test_other_files_are_refused_and_left_alone(federation, tmp_path):
    (tmp_path / "text").write_text("my notes\n" * 100)
    for name, statement in (
        ("foreign", "CREATE TABLE t (x)"),
        ("store", "PRAGMA user_version = 9"),
    ):
        with closing(sqlite3.connect(tmp_path / name)) as database:
            database.execute(statement)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name, cause in [
        ("text", "not a database"),
        ("foreign", "another program"),
        ("store", "version 9"),
        ("no/such/folder", "No such file"),
        ("", "unable to open"),
    ]:
        with pytest.raises(ft.StoreError, match=cause):
            restart(federation, tmp_path / name)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_new_store_is_reported(federation, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    restart(federation, "store")
    assert not caplog.text
    restart(federation, "elsewhere")
    assert f"empty store at {tmp_path / 'elsewhere'}" in caplog.text
