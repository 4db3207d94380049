"""Bad requests get a quick and clear answer, and the round goes on."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import falkor_torch as ft
from falkor_torch.services import RemoteClient
from tests.services.parties import (
    LEAVES,
    MODEL,
    answer,
    ask,
    assert_mean_of,
    begin,
    body_of,
    eventually,
    path_of,
    send,
    take_part,
    update,
    upload_of,
)


def test_bad_uploads_are_refused_before_their_words_are_sent(deploy):
    cluster, clients = deploy()
    coordinator, me = cluster.coordinator, clients[0].identity
    coordinator.open_round(MODEL, deadline=600, number=5)
    upload = upload_of(cluster, 0, 5)
    data, path = body_of(upload), path_of(upload)
    other_model = upload_of(cluster, 0, 5, update(1))
    damaged = data[:99] + bytes([data[99] ^ 1]) + data[100:]
    for caller, where, size, start, options, status, cause in [
        (None, path, len(data), b"", {}, 403, "not signed"),
        (None, path, len(data), b"", {"Authorization": "Falkor 00 11 22"}, 403, "not signed"),
        (ft.Identity.generate(), path, len(data), b"", {}, 403, "not admitted"),
        (me, path, len(data), b"", {"realm": bytes(32)}, 403, "same job file"),
        (me, path.replace("/5/", "/4/"), len(data), b"", {}, 421, "round 4 is over"),
        (me, path.replace("/5/", "/6/"), len(data), b"", {}, 502, "no record of round 6"),
        (me, path.replace("/5/", "/x/"), len(data), b"", {}, 400, "must be an integer"),
        (me, path.replace("?", "0?"), len(data), b"", {}, 400, "nonce"),
        (me, path, 2**50, b"", {}, 413, "the limit here is"),
        (me, path, len(data) - 1, b"", {}, 400, f"has {len(data):,} bytes"),
        (me, path_of(upload, 8), len(data) - 8, b"", {}, 502, "not have exactly the first 8 bytes"),
        (me, path_of(other_model), len(data), b"", {}, 400, "another model"),
        (me, path, len(data), damaged, {}, 422, "do not have their checksums"),
    ]:
        connection = begin(cluster, "root", caller, "PUT", where, size, **options)
        connection.send(start)
        found, text = answer(connection)
        assert (found, cause in text) == (status, True), text

    assert [send(cluster, 0, upload)[0] for _ in range(2)] == [200, 200]
    assert "a different upload" in send(cluster, 0, upload_of(cluster, 0, 5))[1]
    take_part(clients, [1, 2, 3])
    assert_mean_of(coordinator.result(), range(4))
    assert send(cluster, 0, upload)[0] == 200  # it is told that it was counted


def test_each_route_is_for_its_own_callers(deploy):
    cluster, clients = deploy(tree=LEAVES)
    cluster.coordinator.open_round(MODEL, deadline=600)
    client, leaf, stranger = clients[0].identity, cluster.identities["left"], ft.Identity.generate()
    for name, callers, routes in [
        (
            "server-0",
            [client, leaf],
            "PUT cohort, GET share, POST enrolments, GET clients, PUT rounds/1",
        ),
        ("root", [client, leaf], "PUT rounds/1, POST rounds/0/close, POST rounds/0/cancel"),
        ("root", [client, leaf], "POST finish, GET clients"),
        ("root", [client], "POST reports, GET status, GET rounds/0/plan, PUT rounds/0/sum"),
        ("root", [client], "GET rounds/0/sum, PUT rounds/0/empty-sum"),
        ("root", [client, leaf], "GET models/0, PUT models/0"),
        ("root", [client], f"POST rounds/0/places/{leaf.id.hex()}"),
        ("root", [stranger], "GET rounds/0/model, GET rounds/0/result"),
    ]:
        for method, path in map(str.split, routes.split(", ")):
            for caller in callers:
                assert ask(cluster, name, caller, method, f"/v1/{path}")[0] == 403, path


def test_only_the_pinned_key_is_trusted_and_only_tls_is_spoken(deploy):
    cluster, clients = deploy()
    with pytest.raises(ft.ProtocolError, match="does not hold the key"):
        RemoteClient(cluster.job, clients[0].identity, cluster.addresses["server-0"]).join()
    with socket.create_connection(cluster.addresses["root"].split(":"), 30) as plain:
        plain.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        assert not plain.recv(100).startswith(b"HTTP")
    cluster.kill("root")
    with pytest.raises(ft.NetworkError, match="cannot reach the root"):
        RemoteClient(cluster.job, clients[0].identity, cluster.addresses["root"], patience=0).join()


def test_slow_bodies_and_idle_connections_give_way(deploy):
    limits = {"limits.staging_gb": 0, "limits.connections": 20, "limits.idle_seconds": 3}
    limits["limits.min_kb_per_second"] = 1000
    cluster, clients = deploy(12, funnel_fields=limits)
    cluster.coordinator.open_round(MODEL, deadline=600, count=4)
    stalled, uploads = [], {index: upload_of(cluster, index) for index in range(4, 12)}
    for index, upload in uploads.items():  # they hold no more room than they have filled
        data = body_of(upload)
        stalled.append(
            begin(cluster, "root", clients[index].identity, "PUT", path_of(upload), len(data))
        )
        stalled[-1].send(data[:1000])
    eventually(
        lambda: "falkor_staged_bytes 8000.0" in ask(cluster, "root", None, "GET", "/metrics")[1]
    )
    idle = [socket.create_connection(cluster.addresses["root"].split(":"), 30) for _ in range(20)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: take_part(clients, [index]), range(4)))
    assert_mean_of(cluster.coordinator.result(), range(4))
    assert {answer(connection)[0] for connection in stalled} == {408}
    for connection in idle:
        with connection:
            assert connection.recv(1) == b""
    eventually(
        lambda: "falkor_staged_bytes 0.0" in ask(cluster, "root", None, "GET", "/metrics")[1]
    )


def test_a_broken_roster_admits_nobody_until_it_is_mended(deploy, tmp_path):
    cluster, clients = deploy()
    roster = tmp_path / "server-0.roster"
    good = roster.read_text()
    roster.write_text(good + "\noops")
    with pytest.raises(ft.NetworkError, match="roster cannot be read"):
        RemoteClient(cluster.job, clients[0].identity, cluster.addresses["root"], patience=0).join()
    assert "server-0.roster, line 5" in cluster.log("server-0")
    roster.write_text(good.partition("\n")[2])
    assert set(cluster.coordinator.enrolled()) == {client.identity.id for client in clients[1:]}
