"""Nothing that was acknowledged is lost, and nothing else is counted."""

import os
import re
import signal
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import pytest

import falkor_torch as ft
from falkor_torch.services import Coordinator, Phase
from falkor_torch.services.tensor_files import digest_of
from testbed.cluster import free_port
from tests.services.parties import (
    CHAIN,
    LEAVES,
    MODEL,
    PATIENCE,
    ask,
    assert_mean_of,
    begin,
    body_of,
    dealt_to,
    eventually,
    leave_room,
    leaves_of,
    path_of,
    send,
    take_part,
    update,
    upload_of,
    write_model,
)


@pytest.mark.parametrize(("tree", "victims"), [({}, ["root"]), (CHAIN, ["leaf", "inner", "root"])])
def test_acknowledged_uploads_survive_kill_9(deploy, tree, victims):
    cluster, clients = deploy(tree=tree)
    cluster.coordinator.open_round(MODEL, deadline=600)
    for index in range(3):
        take_part(clients, [index])
        cluster.kill(*victims)
        cluster.start(*victims)
    take_part(clients, [3])
    assert_mean_of(cluster.coordinator.result(timeout=60), range(4))


def test_clients_retry_through_kills_at_any_moment(deploy, rng):
    cluster, clients = deploy(24)
    cluster.coordinator.open_round(MODEL, deadline=600)
    with ThreadPoolExecutor(6) as pool:
        uploads = [pool.submit(take_part, clients, [index]) for index in range(24)]
        for index in range(0, 24, 4):  # kills by the clock would starve the clients of a busy host
            wait(uploads[index : index + 4], return_when=FIRST_COMPLETED)
            time.sleep(rng.uniform(0, 0.05))
            cluster.kill("root")
            cluster.start("root")
    for each in uploads:
        each.result()
    assert_mean_of(cluster.coordinator.result(timeout=60), range(24))


def test_half_an_upload_never_touches_the_sum(deploy):
    cluster, clients = deploy()
    cluster.coordinator.open_round(MODEL, deadline=600, count=2)
    upload = upload_of(cluster, 0)
    data = body_of(upload)
    connection = begin(cluster, "root", clients[0].identity, "PUT", path_of(upload), len(data))
    connection.send(data[:-8])
    take_part(clients, [1])
    connection.close()
    take_part(clients, [2])
    assert_mean_of(cluster.coordinator.result(), [1, 2])


def test_a_killed_server_finishes_its_round_and_answers_no_other_cohort(deploy, rng):
    cluster, clients = deploy(3)
    for number in range(4):
        cluster.coordinator.open_round(MODEL, deadline=600)
        take_part(clients, [0, 1])
        if number == 0:  # before it is asked, and then at moments around its answer
            cluster.kill("server-1")
        take_part(clients, [2])
        time.sleep(rng.uniform(0, 0.03))
        cluster.kill("server-1")
        cluster.start("server-1")
        assert_mean_of(cluster.coordinator.result(timeout=60), range(3))

        funnel = ft.Funnel(cluster.plan().round_of(cluster.job))
        for index in range(2):
            funnel.add(upload_of(cluster, index, number))
        cluster.kill("server-1")
        cluster.start("server-1")
        root, cohort = cluster.identities["root"], funnel.close().cohort.to_bytes()
        refusal = ask(cluster, "server-1", root, "PUT", "/v1/cohort", cohort)
        assert "already answered" in refusal[1]


def test_a_root_killed_between_two_shares_asks_for_the_same_cohort(deploy):
    cluster, clients = deploy()
    cluster.coordinator.open_round(MODEL, deadline=600, count=3)
    late = clients[3].next_round()
    os.kill(cluster.processes["server-1"].pid, signal.SIGSTOP)
    take_part(clients, range(3))
    eventually(lambda: "answered round 0" in cluster.log("server-0"))
    cluster.kill("root")
    cluster.start("root")
    assert cluster.coordinator.status().phase is Phase.SEALED
    assert clients[3].submit(late, update(3)) is False
    os.kill(cluster.processes["server-1"].pid, signal.SIGCONT)
    assert_mean_of(cluster.coordinator.result(timeout=60), range(3))
    cluster.kill("root")
    cluster.start("root")
    assert_mean_of(cluster.coordinator.result(), range(3))


def test_a_dead_leaf_costs_only_its_own_clients(deploy):
    cluster, clients = deploy(6, tree=LEAVES, funnel_fields={"patience_seconds": PATIENCE})
    coordinator = cluster.coordinator
    coordinator.open_round(MODEL, deadline=600)
    leaves = leaves_of(cluster, clients)
    stranded = leaves.index("left")
    round_ = clients[stranded].next_round()
    take_part(clients, set(range(6)) - {stranded})
    cluster.kill("left")
    coordinator.close_round()
    assert clients[stranded].submit(round_, update(stranded)) is False
    assert_mean_of(coordinator.result(), [i for i in range(6) if leaves[i] == "right"])

    eventually(lambda: len(coordinator.status().funnels) == 1)
    coordinator.open_round(MODEL, deadline=600)
    take_part(clients, range(6))
    assert_mean_of(coordinator.result(), range(6))


def test_a_leaf_that_comes_back_takes_no_upload_that_cannot_be_counted(deploy):
    cluster, clients = deploy(tree={"leaf": "root"})
    cluster.coordinator.open_round(MODEL, deadline=600, count=2)
    take_part(clients, [0, 1])
    assert_mean_of(cluster.coordinator.result(), [0, 1])
    cluster.kill("root", "leaf")
    cluster.start("leaf")
    upload = upload_of(cluster, 2)
    assert send(cluster, 2, upload, "leaf")[0] in {502, 503}
    cluster.start("root")
    eventually(lambda: send(cluster, 2, upload, "leaf")[0] == 410)


@pytest.mark.parametrize("room", [100_000, 8000])  # too little for the sum; and for SQLite too
def test_a_full_disk_is_an_error_and_not_an_acknowledgement(deploy, room):
    cluster, clients = deploy()
    cluster.coordinator.open_round(MODEL, deadline=600, count=3)
    take_part(clients, [0])
    rounds = [client.next_round() for client in clients[1:3]]
    leave_room(cluster, "root", room)
    for client, round_ in zip(clients[1:3], rounds, strict=True):
        with pytest.raises(ft.StoreError, match="free space"):
            client.submit(round_, update(9))
    leave_room(cluster, "root")
    assert clients[1].submit(rounds[0], update(1), 2)
    take_part(clients, [3])
    assert_mean_of(cluster.coordinator.result(), [0, 1, 3])


def test_a_server_with_a_full_disk_gives_no_share_until_it_has_room(deploy):
    cluster, clients = deploy(2)
    cluster.coordinator.open_round(MODEL, deadline=600)
    leave_room(cluster, "server-0", 4000)
    take_part(clients, [0, 1])
    eventually(lambda: "free space" in cluster.coordinator.status().detail)
    leave_room(cluster, "server-0")
    assert_mean_of(cluster.coordinator.result(timeout=60), [0, 1])


def test_a_restarted_coordinator_asks_for_the_result_that_it_missed(deploy):
    cluster, clients = deploy(3)
    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, range(3))
    eventually(lambda: cluster.coordinator.status().phase is Phase.DONE)
    restarted = Coordinator(cluster.job, cluster.identities["root"], cluster.addresses["root"])
    assert restarted.open_round(MODEL, deadline=600, count=2) == 1
    assert_mean_of(restarted.result(0), range(3))
    take_part(clients, [1, 2])
    assert_mean_of(restarted.result(), [1, 2])


def test_a_retried_opening_is_known_by_its_token_even_after_a_kill(deploy):
    cluster, _ = deploy(2)

    root, model = cluster.identities["root"], write_model(MODEL).blob
    digest = digest_of(model).hex()

    def open_round(token):
        path = f"/v1/rounds/0?count=0&milliseconds=600000&model={digest}&token={token * 32}"
        return ask(cluster, "root", root, "PUT", path)

    assert open_round("a")[0] == 410
    path = f"/v1/models/{digest}?size={model.size}&offset=0"
    assert ask(cluster, "root", root, "PUT", path, model.view())[0] == 200
    assert open_round("a")[0] == 200
    cluster.kill("root")
    cluster.start("root")
    assert open_round("a")[0] == 200
    assert "result(), or call cancel_round()" in open_round("b")[1]
    cluster.coordinator.cancel_round()
    assert "use a higher number" in open_round("b")[1]


def test_a_leaf_that_has_lost_its_parent_acknowledges_nothing(deploy):
    cluster, _ = deploy(tree={"leaf": "root"})
    cluster.coordinator.open_round(MODEL, deadline=600)
    eventually(lambda: send(cluster, 0, upload_of(cluster, 0), "leaf")[0] == 200)
    cluster.kill("root")
    eventually(lambda: "cannot reach the parent" in cluster.log("leaf"))
    eventually(
        lambda: (
            ask(cluster, "leaf", cluster.client_identities[1], "GET", "/v1/rounds/0/model")[0]
            == 502
        )
    )
    assert send(cluster, 1, upload_of(cluster, 1), "leaf")[0] == 502


def test_a_leaf_with_a_full_disk_is_left_out_and_its_clients_learn_why(deploy, caplog):
    cluster, clients = deploy(tree=LEAVES, funnel_fields={"patience_seconds": PATIENCE})
    dealt = dealt_to(cluster, LEAVES)
    leave_room(cluster, "left", 70_000)
    cluster.coordinator.open_round(MODEL, deadline=600, count=2)

    def train(index):
        for round_ in clients[index].rounds():
            assert clients[index].submit(round_, update(index), index + 1)

    with ThreadPoolExecutor(4) as pool:
        loops = [pool.submit(train, index) for index in dealt["left"]]
        for index in dealt["left"]:
            eventually(lambda i=index: clients[i].identity.id.hex() in cluster.log("left"))
        loops += [pool.submit(train, index) for index in dealt["right"]]
        assert cluster.coordinator.result(timeout=60).clients == 2
        cluster.coordinator.finish()
    assert [loop.result() for loop in loops] == [None] * 4
    assert len(re.findall("round 0 has not come.*free space", caplog.text)) >= 2


def test_a_second_funnel_with_one_identity_is_refused(deploy, tmp_path):
    cluster, clients = deploy(tree={"leaf": "root"})
    cluster.addresses["twin"] = f"127.0.0.1:{free_port()}"
    config = (tmp_path / "leaf.toml").read_text().replace("leaf.store", "twin.store")
    (tmp_path / "twin.toml").write_text(
        config.replace(cluster.addresses["leaf"], cluster.addresses["twin"])
    )
    cluster.start("twin")
    eventually(lambda: "another running funnel has this identity" in cluster.log("twin"))
    for _ in range(2):
        cluster.coordinator.open_round(MODEL, deadline=600)
        take_part(clients, range(4))
        assert_mean_of(cluster.coordinator.result(), range(4))


def test_a_root_killed_while_a_leaf_hands_in_still_gets_its_sum(deploy):
    cluster, clients = deploy(tree={"leaf": "root"})
    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, [0, 1])
    os.kill(cluster.processes["leaf"].pid, signal.SIGSTOP)
    cluster.coordinator.close_round()
    cluster.coordinator.status()  # by now the news is in the leaf's socket
    cluster.kill("root")
    os.kill(cluster.processes["leaf"].pid, signal.SIGCONT)
    eventually(lambda: "cannot reach the parent" in cluster.log("leaf"))
    cluster.start("root")
    assert_mean_of(cluster.coordinator.result(timeout=60), [0, 1])
