"""A server's store that is lost, emptied, restored or damaged, under real services."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import falkor_torch as ft
from tests.services.parties import (
    MODEL,
    ask,
    assert_mean_of,
    eventually,
    flip,
    lose_ticket,
    take_part,
    upload_of,
)
from tests.services.test_files import falkor


@pytest.mark.parametrize("fate", ["lost", "emptied", "restored"])
def test_the_job_goes_on_with_no_second_answer_and_no_revoked_client(deploy, tmp_path, fate):
    cluster, clients = deploy()
    store = tmp_path / "server-0.store"
    backup = store.read_bytes()
    falkor(f"revoke {tmp_path / 'server-0.toml'} {clients[3].identity.id.hex()}")
    cluster.coordinator.open_round(MODEL, deadline=600)
    funnel = ft.Funnel(cluster.plan().round_of(cluster.job))
    for index in range(2):
        funnel.add(upload_of(cluster, index))
    take_part(clients, range(3))
    cluster.coordinator.result()

    cluster.kill("server-0")
    store.unlink()
    if fate != "lost":
        store.write_bytes(backup if fate == "restored" else b"")
    cluster.start("server-0")
    assert len(cluster.coordinator.enrolled()) == 3
    second = funnel.close().cohort.to_bytes()
    _, text = ask(cluster, "server-0", cluster.identities["root"], "PUT", "/v1/cohort", second)
    assert "already answered" in text
    with pytest.raises(ft.ProtocolError, match="revoked"):
        clients[3].join()
    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, range(3))
    assert_mean_of(cluster.coordinator.result(), range(3))


def test_a_damaged_store_stops_its_server_and_the_open_round_outlives_it(deploy, tmp_path):
    cluster, clients = deploy(2)
    store = tmp_path / "server-0.store"
    cluster.coordinator.open_round(MODEL, deadline=600)
    cluster.kill("server-0")
    take_part(clients, range(2))
    flip(store, store.read_bytes().index(clients[0].identity.id))
    assert "is damaged; move it away" in falkor(f"serve server {tmp_path / 'server-0.toml'}", 1)
    store.unlink()
    cluster.start("server-0")
    assert_mean_of(cluster.coordinator.result(timeout=60), range(2))


def test_waiting_clients_enrol_again_when_the_root_has_lost_its_store_too(deploy, tmp_path):
    cluster, clients = deploy(2)
    cluster.kill("root", "server-0")
    shutil.rmtree(tmp_path / "root.store")
    (tmp_path / "server-0.store").unlink()
    cluster.start("root", "server-0")
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(take_part, clients, [index]) for index in range(2)]
        eventually(lambda: len(cluster.coordinator.enrolled()) == 2)
        assert_mean_of(cluster.coordinator.run_round(MODEL, deadline=600), range(2))
        for each in waiting:
            each.result()


def test_a_reboot_fails_the_open_round_alone(deploy):
    cluster, clients = deploy(2)
    cluster.coordinator.open_round(MODEL, deadline=600)
    lose_ticket(cluster, "server-0")
    take_part(clients, range(2))
    with pytest.raises(ft.ProtocolError, match="rebooted; open a new round"):
        cluster.coordinator.result()
    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, range(2))
    assert_mean_of(cluster.coordinator.result(), range(2))
