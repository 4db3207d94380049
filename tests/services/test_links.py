"""Rounds of many sections, over links that are cut, stall or crawl, and through restarts."""

import contextlib
import logging
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import falkor_torch as ft
from falkor_torch import mpc
from falkor_torch.network import transfers
from falkor_torch.services import Coordinator, Phase
from testbed.link import Link
from tests.services.parties import (
    LEAF,
    MODEL,
    answer,
    ask,
    assert_mean_of,
    begin,
    body_of,
    eventually,
    flip,
    path_of,
    take_part,
    update,
    upload_of,
)
from tests.tensors.test_by_range import save_shards

VALUES = 5_500_000  # two windows, and as a model too large for memory
UPLOAD = 8 * VALUES
LARGE = {"w": torch.linspace(-1, 1, VALUES, dtype=torch.float64), "frozen": torch.ones(6_000_000)}
TEMPLATE = {"w": LARGE["w"]}
IN_FLIGHT = 3_000_000


def trained(index):
    return {"w": LARGE["w"].flip(0) * (index + 1)}


def submit(clients, index):
    round_ = clients[index].next_round(timeout=120)
    assert torch.equal(round_.model["w"], LARGE["w"])
    assert clients[index].submit(round_, trained(index))


def assert_is_mean(result, indices):
    expected = sum(trained(index)["w"] for index in indices) / len(indices)
    torch.testing.assert_close(result.mean["w"], expected, rtol=0, atol=2**-25)


def held(cluster, name):
    return sum(path.stat().st_size for path in (cluster.folder / f"{name}.store/uploads").iterdir())


def test_every_link_is_cut_again_and_again_and_little_is_sent_twice(deploy, tmp_path):
    cluster, clients = deploy(2, TEMPLATE, tree=LEAF, uplink="leaf", access="leaf", to_server=True)
    with contextlib.closing(Link(cluster.addresses["root"])) as to_root:
        links = [to_root, cluster.uplink, cluster.access, cluster.to_server]
        for link in links:
            link.cut_every = 4_000_000
        coordinator = Coordinator(cluster.job, cluster.identities["root"], to_root.address)
        coordinator.open_round(save_shards(tmp_path / "model", LARGE), deadline=600)
        for index in range(2):
            submit(clients, index)
        assert_is_mean(coordinator.result(timeout=300), range(2))
    model = sum(tensor.nbytes for tensor in LARGE.values())
    needed = [model + UPLOAD, model + UPLOAD, 2 * (model + UPLOAD), UPLOAD]
    for link, size in zip(links, needed, strict=True):
        assert size < link.sent + link.received < 1.25 * size
    eventually(lambda: held(cluster, "root") + held(cluster, "leaf") == 0)
    assert not list((tmp_path / "root.store/unmasking").iterdir())


def test_each_transfer_goes_on_after_its_service_restarts(deploy):
    cluster, clients = deploy(2, TEMPLATE, tree=LEAF, uplink="leaf", access="leaf", to_server=True)

    def restart_when_stalled(link, *names):
        assert link.struck.wait(120)
        cluster.kill(*names)
        cluster.start(*names)
        link.flowing.set()

    def moved(link):
        return link.sent + link.received

    with ThreadPoolExecutor(1) as pool:
        cluster.uplink.stall_after(UPLOAD // 2)  # the model, on its way to the leaf
        cluster.coordinator.open_round(TEMPLATE, deadline=600)
        restart_when_stalled(cluster.uplink, "leaf")
        cluster.access.stall_after(UPLOAD // 2)  # to a client
        waiting = pool.submit(clients[0].next_round)
        restart_when_stalled(cluster.access, "leaf")
        round_ = waiting.result()
        cluster.access.stall_after(UPLOAD // 2)  # an upload
        waiting = pool.submit(clients[0].submit, round_, trained(0))
        restart_when_stalled(cluster.access, "leaf")
        assert waiting.result()
        assert moved(cluster.access) < 2 * (UPLOAD + IN_FLIGHT)
        cluster.uplink.stall_after(UPLOAD // 2)  # the leaf's sum
        cluster.to_server.stall_after(UPLOAD * 9 // 10)  # the second window of a share
        submit(clients, 1)
        restart_when_stalled(cluster.uplink, "leaf", "root")
        restart_when_stalled(cluster.to_server, "server-0", "root")
    assert_is_mean(cluster.coordinator.result(timeout=120), range(2))
    assert moved(cluster.uplink) < 2 * (UPLOAD + IN_FLIGHT)
    assert moved(cluster.to_server) < UPLOAD + IN_FLIGHT


@pytest.mark.parametrize("victim", ["result", "share-0-1"])
def test_files_that_a_power_cut_has_spoilt_give_no_wrong_mean(deploy, tmp_path, victim):
    cluster, clients = deploy(2, TEMPLATE, to_server=True)
    cluster.coordinator.open_round(TEMPLATE, deadline=600)
    cluster.to_server.stall_after(UPLOAD * 9 // 10)
    for index in range(2):
        submit(clients, index)
    folder = tmp_path / "root.store/unmasking"
    assert cluster.to_server.struck.wait(120)
    eventually((folder / "checkpoint").exists)
    cluster.kill("root")
    flip(folder / victim, 10_000)
    cluster.start("root")
    cluster.to_server.flowing.set()
    assert_is_mean(cluster.coordinator.result(timeout=120), range(2))


def test_nor_does_the_spoilt_start_of_an_upload(deploy, tmp_path):
    cluster, clients = deploy(2, tree=LEAF, access="leaf")
    cluster.coordinator.open_round(MODEL, deadline=600)
    round_ = clients[0].next_round()
    cluster.access.stall_after(120_000)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(clients[0].submit, round_, update(0))
        assert cluster.access.struck.wait(60)
        eventually(lambda: held(cluster, "leaf") > 0)
        cluster.kill("leaf")
        flip(next((tmp_path / "leaf.store/uploads").iterdir()), 3)
        cluster.start("leaf")
        cluster.access.flowing.set()
        assert waiting.result()
    take_part(clients, [1])
    assert_mean_of(cluster.coordinator.result(timeout=60), [0, 1])


def test_a_link_that_crawls_and_stalls_finishes_and_shows_progress(deploy, caplog, monkeypatch):
    monkeypatch.setattr(transfers, "_REPORT_SECONDS", 1e-9)
    fields = {"limits.idle_seconds": 3, "limits.min_kb_per_second": 10}
    cluster, clients = deploy(2, tree=LEAF, access="leaf", funnel_fields=fields)
    cluster.coordinator.open_round(MODEL, deadline=600)
    round_ = clients[0].next_round()
    cluster.access.bytes_per_second = 20_000
    cluster.access.stall_after(80_000)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(clients[0].submit, round_, update(0))
        eventually(lambda: "a body was cut off" in cluster.log("leaf"))
        cluster.access.flowing.set()
        assert waiting.result()
    cluster.access.bytes_per_second = 1e9
    take_part(clients, [1])
    assert_mean_of(cluster.coordinator.result(timeout=60), [0, 1])
    assert "the upload to round 0 failed" in caplog.text
    shown = [each for each in caplog.records if each.name == "falkor_torch.progress"]
    assert any("upload to round 0: 100% of 0.2 MB" in each.getMessage() for each in shown)
    assert {each.levelno for each in shown} == {logging.INFO}


def test_a_small_upload_crosses_a_link_too_thin_for_a_record_within_the_idle_limit(deploy):
    template = {"w": torch.zeros(2500)}
    fields = {"limits.idle_seconds": 2, "limits.min_kb_per_second": 0.5}
    cluster, clients = deploy(2, template, tree=LEAF, access="leaf", funnel_fields=fields)
    cluster.coordinator.open_round(template, deadline=600)
    round_ = clients[0].next_round()
    cluster.access.bytes_per_second = 4000
    assert clients[0].submit(round_, template)


def test_clients_that_crawl_give_way_to_a_fast_one(deploy):
    """They hold every place for uploads, and the funnel has room for only two whole ones."""
    limits = {"limits.connections": 10, "limits.staging_gb": 0, "limits.min_kb_per_second": 0.1}
    cluster, clients = deploy(7, funnel_fields={**limits, "limits.idle_seconds": 600})
    cluster.coordinator.open_round(MODEL, deadline=600, count=3)
    uploads, crawling = [upload_of(cluster, index) for index in range(5)], []
    for client, upload in zip(clients, uploads, strict=False):
        size = len(body_of(upload))
        crawling.append(begin(cluster, "root", client.identity, "PUT", path_of(upload), size))
        crawling[-1].send(body_of(upload)[:800])
        eventually(lambda: held(cluster, "root") == 800 * len(crawling))
    take_part(clients, [5, 6])
    for connection in crawling:
        connection.close()
    path, me = path_of(uploads[0], 800), clients[0].identity
    assert ask(cluster, "root", me, "GET", path) == (200, (800).to_bytes(8, "little").decode())
    assert ask(cluster, "root", me, "PUT", path, body_of(uploads[0])[800:])[0] == 200
    assert_mean_of(cluster.coordinator.result(timeout=60), [0, 5, 6])
    assert "others were waiting" in cluster.log("root")
    assert held(cluster, "root") == 0


def test_slow_clients_leave_room_for_a_fast_one(deploy):
    fields = {"limits.staging_gb": 0, "limits.idle_seconds": 600}
    cluster, clients = deploy(3, funnel_fields=fields)
    cluster.coordinator.open_round(MODEL, deadline=600)
    slow = []
    for index, head_start in enumerate([8000, 800]):
        body, path = body_of(upload := upload_of(cluster, index)), path_of(upload)
        slow.append((begin(cluster, "root", clients[index].identity, "PUT", path, len(body)), body))
        slow[-1][0].send(body[:head_start])
    eventually(lambda: held(cluster, "root") == 8800)
    time.sleep(3.5)  # after which they have crawled
    (first, first_body), (second, second_body) = slow
    first.send(first_body[8000:120_000])
    eventually(lambda: held(cluster, "root") == 120_800)
    second.send(second_body[800:60_000])
    assert "room for uploads is full" in answer(second)[1]
    take_part(clients, [2])
    first.send(first_body[120_000:])
    assert answer(first)[0] == 200
    take_part(clients, [1])
    assert_mean_of(cluster.coordinator.result(timeout=60), range(3))


def test_a_sender_that_calls_again_takes_over_from_its_dead_connection(deploy):
    cluster, clients = deploy(2, funnel_fields={"limits.idle_seconds": 600})
    cluster.coordinator.open_round(MODEL, deadline=600)
    upload, me = upload_of(cluster, 0), clients[0].identity
    dead = begin(cluster, "root", me, "PUT", path_of(upload), len(body_of(upload)))
    dead.send(body_of(upload)[:1003])
    eventually(lambda: held(cluster, "root") == 1000)
    assert ask(cluster, "root", me, "PUT", path_of(upload, 1000), body_of(upload)[1000:])[0] == 200
    assert answer(dead)[0] == 408
    take_part(clients, [1])
    assert_mean_of(cluster.coordinator.result(timeout=60), [0, 1])


def test_staged_uploads_keep_to_their_limit_and_outlast_kills_as_they_are_merged(deploy):
    template = {"w": torch.zeros(1_100_000, dtype=torch.float64)}
    cluster, clients = deploy(9, template, funnel_fields={"limits.staging_gb": 0})
    cluster.coordinator.open_round(template, deadline=600)
    sizes, ended = [], threading.Event()

    def watch():
        while not ended.wait(0.002):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(held(cluster, "root"))

    def send(index):
        return clients[index].submit(clients[index].next_round(), {"w": template["w"] + index})

    with ThreadPoolExecutor(10) as pool:
        pool.submit(watch)
        try:
            uploads = [pool.submit(send, index) for index in range(9)]
            for done in (2, 5):
                eventually(lambda done=done: sum(each.done() for each in uploads) >= done)
                cluster.kill("root")
                cluster.start("root")
            assert all(each.result() for each in uploads)
        finally:
            ended.set()
    assert cluster.coordinator.result(timeout=60).mean["w"].unique().tolist() == [4]
    assert 8_800_000 < max(sizes) < 3 * 8_800_000


def test_an_update_that_changes_on_its_way_starts_again_under_new_masks(deploy, tmp_path, caplog):
    cluster, clients = deploy(2, TEMPLATE, tree=LEAF, access="leaf")
    cluster.coordinator.open_round(TEMPLATE, deadline=600)
    round_, live = clients[0].next_round(), trained(5)
    cluster.access.stall_after(UPLOAD // 4)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(clients[0].submit, round_, live)
        assert cluster.access.struck.wait(60)
        (first,) = (tmp_path / "leaf.store/uploads").iterdir()
        live["w"].copy_(trained(0)["w"])
        cluster.access.flowing.set()
        assert waiting.result()
    (second,) = (tmp_path / "leaf.store/uploads").iterdir()
    assert (first != second, "starting again with new masks" in caplog.text) == (True, True)
    submit(clients, 1)
    assert_is_mean(cluster.coordinator.result(timeout=120), range(2))


@pytest.mark.parametrize("tree", [{}, LEAF])
def test_a_large_upload_that_is_damaged_on_the_disk_is_never_counted(deploy, tmp_path, tree):
    cluster, clients = deploy(2, TEMPLATE, tree=tree, funnel_fields={"patience_seconds": 4})
    name = "leaf" if tree else "root"
    cluster.coordinator.open_round(TEMPLATE, deadline=600)
    submit(clients, 0)
    flip(next((tmp_path / f"{name}.store/uploads").iterdir()), UPLOAD // 2)
    submit(clients, 1)
    with pytest.raises(ft.ProtocolError, match="0 clients uploaded" if tree else "is damaged"):
        cluster.coordinator.result(timeout=120)
    assert "damaged" in cluster.log(name)


def test_noise_is_the_same_after_a_server_restarts_in_the_middle_of_its_share(deploy):
    privacy = ft.Privacy(clip_norm=1, noise_multiplier=2, rounds=1)
    cluster, clients = deploy(2, TEMPLATE, to_server=True, privacy=privacy, updates="models")
    cluster.coordinator.open_round(TEMPLATE, deadline=600)
    cluster.to_server.stall_after(UPLOAD * 9 // 10)
    for client in clients:
        assert client.submit(client.next_round(), TEMPLATE)
    assert cluster.to_server.struck.wait(120)
    cluster.kill("server-0")
    cluster.start("server-0")
    cluster.to_server.flowing.set()
    noise = cluster.coordinator.result(timeout=120).mean["w"] - TEMPLATE["w"]
    assert float(noise.std()) == pytest.approx(2**0.5, rel=0.01)


def test_a_total_and_a_step_cross_a_link_that_is_cut(deploy):
    template = {"w": torch.zeros(60_000, dtype=torch.float64)}
    options = {"release": mpc.FedAvg(), "updates": "changes"}
    cluster, clients = deploy(2, template, to_server=True, **options)
    cluster.to_server.cut_every = 300_000
    cluster.coordinator.open_round(template, deadline=600)
    for index, client in enumerate(clients):
        assert client.submit(client.next_round(), {"w": template["w"] + index})
    assert cluster.coordinator.result(timeout=120).step["w"].unique().tolist() == [0.5]


def test_a_cancelled_round_leaves_no_model_and_no_total(deploy, tmp_path):
    template = {"w": torch.zeros(200_000, dtype=torch.float64)}
    options = {"release": mpc.FedAvg(), "updates": "changes", "tree": LEAF}
    cluster, clients = deploy(2, template, uplink="leaf", to_server=True, **options)
    cluster.uplink.stall_after(500_000)
    cluster.coordinator.open_round(template, deadline=600)
    eventually(lambda: list((tmp_path / "leaf.store/incoming").iterdir()))
    cluster.kill("leaf")
    cluster.coordinator.cancel_round()
    cluster.uplink.flowing.set()
    cluster.start("leaf")
    eventually(lambda: not list((tmp_path / "leaf.store/incoming").iterdir()))

    cluster.coordinator.open_round(template, deadline=600)
    cluster.to_server.stall_after(500_000)
    assert all(client.submit(client.next_round(timeout=60), template) for client in clients)
    eventually(lambda: list((tmp_path / "server-1.store.total").iterdir()))
    cluster.coordinator.cancel_round()
    cluster.to_server.flowing.set()
    eventually(lambda: cluster.coordinator.status().funnels)

    def is_tidy_in_a_new_round():
        cluster.coordinator.open_round(template, deadline=600)
        cluster.coordinator.cancel_round()
        return not list(tmp_path.glob("*.total/*"))

    eventually(is_tidy_in_a_new_round)


def test_a_job_too_large_for_a_disk_is_refused_when_its_round_opens(deploy, tmp_path):
    values = shutil.disk_usage(tmp_path).total // 8
    template = {"w": torch.empty(min(values, 2**39), device="meta")}
    cluster, _ = deploy(2, template, updates="changes")
    with pytest.raises(ft.StoreError, match=r"needs .*B in .*root.store, whose disk has"):
        cluster.coordinator.open_round(MODEL, deadline=600)
    assert cluster.coordinator.status().phase is Phase.IDLE
