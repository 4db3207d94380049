"""What `submit` says is true, whatever became of the acknowledgement."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import falkor_torch as ft
from falkor_torch.services import RemoteClient
from tests.services.parties import (
    LEAF,
    MODEL,
    assert_mean_of,
    body_of,
    take_part,
    update,
    upload_of,
)


def lose_next_acknowledgement(cluster):
    cluster.access.lose_reply_after(len(body_of(upload_of(cluster, 0))))


def test_a_counted_upload_is_true_though_its_leaf_never_says_so(deploy):
    cluster, clients = deploy(2, tree=LEAF, access="leaf")
    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, [0])
    lose_next_acknowledgement(cluster)
    take_part(clients, [1])
    assert cluster.access.struck.is_set()
    assert_mean_of(cluster.coordinator.result(), [0, 1])


def test_a_cut_upload_is_logged_and_goes_on(deploy, caplog):
    template = {"w": MODEL["w"].repeat(100)}  # more than the sockets hold
    cluster, clients = deploy(2, template, tree=LEAF, access="leaf")
    cluster.coordinator.open_round(MODEL, deadline=600)
    cluster.access.cut_after(100_000)
    for client in clients:
        assert client.submit(client.next_round(), template)
    assert cluster.coordinator.result().clients == 2
    assert caplog.text.count("the upload to round 0 failed: cannot reach the leaf") == 1
    assert "refused" not in cluster.log("leaf")


def test_a_second_submit_is_never_false_even_rounds_later(deploy):
    cluster, clients = deploy(tree=LEAF)
    cluster.coordinator.open_round(MODEL, deadline=600, count=2)
    counted, late = clients[0].next_round(), clients[3].next_round()
    assert clients[0].submit(counted, update(0))
    for others in ([1], [1, 2], [1, 2]):
        for client in (clients[0], cluster.client(0)):
            with pytest.raises(ft.ProtocolError, match="that one counts"):
                client.submit(counted, update(0))
        take_part(clients, others)
        assert cluster.coordinator.result().clients == 2
        cluster.kill("root")
        cluster.start("root")
        cluster.coordinator.open_round(MODEL, deadline=600, count=2)
    assert [clients[3].submit(late, update(3)) for _ in range(2)] == [False, False]


def test_what_cannot_be_known_is_an_error(deploy, tmp_path):
    cluster, clients = deploy(3, tree=LEAF, access="leaf")
    cluster.coordinator.open_round(MODEL, deadline=600)
    round_ = clients[0].next_round()
    lose_next_acknowledgement(cluster)
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(clients[0].submit, round_, update(0))
        assert cluster.access.struck.wait(60)
        cluster.kill("root")
        shutil.rmtree(tmp_path / "root.store")
        cluster.start("root")
        with pytest.raises(ft.NetworkError, match="may have been counted in round 0"):
            outcome.result(60)


def test_a_root_with_no_leaves_and_a_lost_store_keeps_nobody_waiting(deploy, tmp_path):
    cluster, clients = deploy(2)
    cluster.coordinator.open_round(MODEL, deadline=600)
    round_ = clients[0].next_round()
    cluster.kill("root")
    shutil.rmtree(tmp_path / "root.store")
    cluster.start("root")
    hasty = RemoteClient(cluster.job, clients[0].identity, cluster.addresses["root"], patience=0)
    with pytest.raises(ft.NetworkError, match="no record of round 0"):
        hasty.submit(round_, update(0))


def test_a_restored_root_denies_no_round_that_it_never_saw(deploy, tmp_path):
    cluster, clients = deploy(2)
    store, coordinator = tmp_path / "root.store", cluster.coordinator
    coordinator.open_round(MODEL, deadline=600)
    coordinator.cancel_round()
    backup = shutil.copytree(store, tmp_path / "backup")
    coordinator.open_round(MODEL, deadline=600)
    counted = clients[0].next_round()
    assert clients[0].submit(counted, update(0))
    take_part(clients, [1])
    assert_mean_of(coordinator.result(), [0, 1])
    cluster.kill("root")
    shutil.rmtree(store)
    backup.rename(store)
    cluster.start("root")
    coordinator.open_round(MODEL, deadline=600, number=2)
    with pytest.raises(ft.NetworkError, match="may have been counted in round 1"):
        clients[0].submit(counted, update(0))
