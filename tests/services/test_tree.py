"""A tree counts every acknowledged upload, and never more than `max_clients`."""

import dataclasses
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import falkor_torch as ft
from falkor_torch.services import Phase
from testbed.cluster import Cluster
from tests.services.parties import (
    CHAIN,
    LEAF,
    LEAVES,
    MODEL,
    PATIENCE,
    answer,
    ask,
    assert_mean_of,
    begin,
    body_of,
    dealt_to,
    eventually,
    flip,
    leave_room,
    opened,
    path_of,
    send,
    staged,
    take_part,
    update,
    upload_of,
)

IMPATIENT = {"patience_seconds": PATIENCE}
PAST_PATIENCE = PATIENCE + 2
FORK = {"inner": "root", "left": "inner", "right": "root"}


def test_a_cut_or_dead_connection_costs_no_sum(deploy):
    cluster, clients = deploy(2, tree=LEAF, uplink="leaf")
    cluster.coordinator.open_round(MODEL, deadline=600)
    cluster.uplink.cut_after(100_000)
    take_part(clients, [0, 1])
    assert_mean_of(cluster.coordinator.result(timeout=60), [0, 1])
    assert cluster.uplink.struck.is_set()

    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, [0])
    cluster.uplink.freeze()
    take_part(clients, [1])
    # Reports and polls need new connections, well before the old ones' minute is up.
    assert_mean_of(cluster.coordinator.result(timeout=40), [0, 1])


def test_a_poll_that_dies_between_rounds_costs_no_round(deploy):
    cluster, clients = deploy(2, tree=LEAF, uplink="leaf")
    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, [0, 1])
    eventually(lambda: "round 0 is done" in cluster.log("leaf"))
    cluster.uplink.freeze()
    cluster.coordinator.open_round(MODEL, deadline=40)
    take_part(clients, [0, 1])
    assert_mean_of(cluster.coordinator.result(timeout=60), [0, 1])


@pytest.mark.parametrize("full", ["root", "inner"])
def test_a_round_waits_for_room_on_a_parents_disk(deploy, full):
    cluster, clients = deploy(2, tree=CHAIN, funnel_fields=IMPATIENT)
    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, [0])
    leave_room(cluster, full, 100_000)  # enough for SQLite, and too little for the sum
    take_part(clients, [1])
    eventually(lambda: "free space" in cluster.log(full))
    time.sleep(PAST_PATIENCE)
    assert ("free space" in cluster.coordinator.status().detail) == (full == "root")
    leave_room(cluster, full)
    assert_mean_of(cluster.coordinator.result(timeout=60), [0, 1])


def test_a_parent_that_stalls_blames_no_child(deploy):
    cluster, clients = deploy(tree=LEAF, funnel_fields=IMPATIENT)
    root, leaf = (cluster.processes[name].pid for name in ("root", "leaf"))
    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, [0, 1])
    os.kill(leaf, signal.SIGSTOP)
    cluster.coordinator.close_round()
    os.kill(root, signal.SIGSTOP)
    time.sleep(PAST_PATIENCE)
    os.kill(root, signal.SIGCONT)
    assert cluster.coordinator.status().phase is Phase.CLOSING
    os.kill(leaf, signal.SIGCONT)
    assert_mean_of(cluster.coordinator.result(timeout=60), [0, 1])


def test_a_leaf_hands_in_again_to_a_parent_that_has_lost_its_store(deploy, tmp_path):
    cluster, clients = deploy(2, tree=CHAIN)
    cluster.coordinator.open_round(MODEL, deadline=600)
    leave_room(cluster, "root", 100_000)
    take_part(clients, [0, 1])
    eventually(lambda: "handed in 2" in cluster.log("inner"))
    cluster.kill("inner")
    shutil.rmtree(tmp_path / "inner.store")
    cluster.start("inner")
    eventually(lambda: cluster.log("inner").count("handed in 2") == 2)
    leave_room(cluster, "root")
    assert_mean_of(cluster.coordinator.result(timeout=60), [0, 1])


def test_a_leaf_with_a_damaged_store_holds_up_no_round(deploy, tmp_path):
    cluster, clients = deploy(tree=LEAVES, funnel_fields=IMPATIENT)
    dealt = dealt_to(cluster, LEAVES)
    first, second = dealt["left"]
    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, [first, *dealt["right"]])
    round_ = clients[second].next_round()
    flip(tmp_path / "left.store/sum-1", 9)
    for _ in range(2):
        with pytest.raises(ft.StoreError, match="sum-1 is damaged; delete"):
            clients[second].submit(round_, update(second))
    cluster.coordinator.close_round()
    assert_mean_of(cluster.coordinator.result(timeout=60), dealt["right"])


def test_new_rounds_leave_out_a_leaf_until_it_can_store_one(deploy):
    model = {"w": torch.zeros(100_000)}
    cluster, clients = deploy(2, model, tree=LEAF)
    coordinator = cluster.coordinator
    leave_room(cluster, "leaf", 200_000)  # enough for a round that leaves it out
    coordinator.open_round(model, deadline=600)
    eventually(lambda: "free space" in cluster.log("leaf"))
    coordinator.cancel_round()
    eventually(lambda: not coordinator.status().funnels)
    for number in (1, 2):
        coordinator.open_round(model, deadline=600)
        assert not cluster.plan().nodes
        eventually(lambda number=number: f"round {number} is open" in cluster.log("leaf"))
        assert all(client.submit(client.next_round(), model) for client in clients)
        assert coordinator.result(timeout=60).clients == 2
    leave_room(cluster, "leaf")
    coordinator.wait_for(funnels=1, timeout=60)


def test_a_leaf_whose_sum_is_refused_for_good_holds_up_no_round(deploy):
    cluster, clients = deploy(tree=LEAVES, funnel_fields=IMPATIENT)
    dealt = dealt_to(cluster, LEAVES)
    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, [dealt["left"][0], *dealt["right"]])
    cluster.kill("left")
    folder, left = cluster.folder / "left.store", cluster.identities["left"].id
    with opened(folder, cluster.job, left) as (store, _):
        store.write([staged(store, dataclasses.replace(upload_of(cluster, 0), client=bytes(16)))])
    cluster.start("left")
    assert_mean_of(cluster.coordinator.result(timeout=60), dealt["right"])
    assert "refused for good" in cluster.log("left")


def test_a_leaf_below_a_funnel_that_is_cut_off_acknowledges_nothing(deploy):
    cluster, clients = deploy(tree=CHAIN)
    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, [0])
    cluster.kill("root")
    other = clients[1].identity
    eventually(lambda: ask(cluster, "leaf", other, "GET", "/v1/rounds/0/model")[0] == 502)
    assert send(cluster, 1, upload_of(cluster, 1), "leaf")[0] == 502


def test_a_funnel_that_the_round_left_out_takes_no_upload(tmp_path):
    cluster = Cluster(tmp_path, MODEL, 2, tree=LEAF)
    try:
        cluster.start(*cluster.servers, "root")
        for index in range(2):
            cluster.client(index).join()
        cluster.coordinator.open_round(MODEL, deadline=600)
        cluster.start("leaf")
        upload = upload_of(cluster, 0)
        eventually(lambda: "the root takes the uploads" in send(cluster, 0, upload, "leaf")[1])
    finally:
        cluster.kill(*cluster.processes)


def test_one_leaf_may_fill_a_round_and_no_crowd_passes_max_clients(deploy):
    cluster, clients = deploy(10, tree=FORK, min_clients=3, max_clients=4)
    online = dealt_to(cluster, LEAVES)["left"][:3]
    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, online)
    cluster.coordinator.close_round()
    assert_mean_of(cluster.coordinator.result(), online)

    cluster.coordinator.open_round(MODEL, deadline=600)
    rounds = [client.next_round() for client in clients]
    assert clients[0].submit(rounds[0], update(0))
    cluster.kill("root", *FORK)
    cluster.start("root", *FORK)
    with ThreadPoolExecutor(9) as pool:
        said = pool.map(lambda i: clients[i].submit(rounds[i], update(i), i + 1), range(1, 10))
        counted = [index for index, each in enumerate([True, *said]) if each]
    assert len(counted) == 4
    assert_mean_of(cluster.coordinator.result(), counted)


def test_a_leaf_gives_back_a_place_that_it_could_not_fill(deploy):
    cluster, clients = deploy(tree=LEAVES, max_clients=2)
    dealt = dealt_to(cluster, LEAVES)
    cluster.coordinator.open_round(MODEL, deadline=600)
    unlucky = clients[dealt["left"][0]]
    round_ = unlucky.next_round()
    leave_room(cluster, "left", 100_000)
    with pytest.raises(ft.StoreError, match="free space"):
        unlucky.submit(round_, update(0))
    take_part(clients, dealt["right"])
    assert_mean_of(cluster.coordinator.result(timeout=60), dealt["right"])


def test_a_client_waits_with_its_body_unsent_while_a_dead_leaf_holds_the_place(deploy, tmp_path):
    cluster, clients = deploy(tree=LEAVES, max_clients=2)
    dealt = dealt_to(cluster, LEAVES)
    first, second = dealt["right"]
    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, dealt["left"][:1])
    eventually(lambda: cluster.coordinator.status().clients == 1)
    cluster.kill("left")
    eventually(lambda: cluster.coordinator.status().clients == 0)
    take_part(clients, [first])
    upload, waiting = upload_of(cluster, second), clients[second]
    head = begin(cluster, "right", waiting.identity, "PUT", path_of(upload), len(body_of(upload)))
    assert answer(head) == (503, "every place in the round is taken just now; try again")
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(waiting.submit, waiting.next_round(), update(second), second + 1)
        shutil.rmtree(tmp_path / "left.store")  # so it comes back with its place empty
        cluster.start("left")
        assert outcome.result(60)
    assert_mean_of(cluster.coordinator.result(timeout=60), dealt["right"])


@pytest.mark.parametrize("tree", [{}, CHAIN])
def test_no_round_counts_or_waits_for_a_client_of_weight_0(deploy, tree):
    cluster, clients = deploy(tree=tree)
    coordinator = cluster.coordinator

    def abstain(*indices):
        for index in indices:
            assert clients[index].submit(clients[index].next_round(), update(index), 0)

    coordinator.open_round(MODEL, deadline=600, count=3)
    abstain(0)
    cluster.kill("root", *tree)
    cluster.start("root", *tree)
    eventually(lambda: coordinator.status().abstained == 1)
    take_part(clients, [1, 2])
    abstain(3)
    assert_mean_of(coordinator.result(timeout=60), [1, 2])

    coordinator.open_round(MODEL, deadline=600)
    abstain(0, 1, 2)
    take_part(clients, [3])
    with pytest.raises(ft.ProtocolError, match=r"1 clients uploaded in time and 3 abstained"):
        coordinator.result(timeout=60)


def test_nobody_abstains_under_privacy(deploy):
    template = {"w": MODEL["w"]}
    cluster, _ = deploy(
        2, template, privacy=ft.Privacy(clip_norm=1, noise_multiplier=1, rounds=1), updates="models"
    )
    cluster.coordinator.open_round(template, deadline=600)
    digest = cluster.plan().round_of(cluster.job).digest
    path = f"/v1/rounds/0/abstentions/{'0' * 32}?round={digest.hex()}"
    assert "nobody abstains" in ask(cluster, "root", cluster.client_identities[0], "PUT", path)[1]


def lose_root(cluster):
    cluster.kill("root")
    shutil.rmtree(cluster.folder / "root.store")
    cluster.start("root")


def test_a_root_that_has_lost_its_store_demands_a_number_that_no_funnel_has_seen(deploy):
    cluster, clients = deploy(tree=CHAIN)
    coordinator = cluster.coordinator
    coordinator.open_round(MODEL, deadline=600)
    take_part(clients, [0, 1])
    cluster.kill("inner")
    shutil.rmtree(cluster.folder / "inner.store")
    lose_root(cluster)
    cluster.start("inner")
    eventually(lambda: "has seen another round 0" in cluster.log("leaf"))
    coordinator.wait_for(funnels=2, timeout=60)
    with pytest.raises(ft.ProtocolError, match="pass number=1"):
        coordinator.open_round(MODEL, deadline=600)
    coordinator.open_round(MODEL, deadline=600, count=2, number=1)
    take_part(clients, [2, 3])
    assert_mean_of(coordinator.result(timeout=60), [2, 3])


def test_a_leaf_takes_no_round_for_its_own_by_number_and_model(deploy):
    cluster, clients = deploy(tree=LEAF)
    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, [0, 1])
    cluster.kill("leaf")
    lose_root(cluster)
    assert cluster.coordinator.open_round(MODEL, deadline=600, count=2) == 0
    cluster.start("leaf")
    eventually(lambda: "has seen another round 0" in cluster.log("leaf"))
    take_part(clients, [2, 3])
    assert_mean_of(cluster.coordinator.result(timeout=60), [2, 3])
