"""Party programs over TLS, with a thread for each party."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import falkor_torch as ft
from falkor_torch.network import Peer, run_over_tls
from falkor_torch.parties import Expect, Send


def run_mesh(programs, parties=3, timeout=20, impostor=None):
    identities = [ft.Identity.generate() for _ in range(parties)]
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in identities]
    addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in listeners]

    def run(me):
        peers = {
            other: Peer(identities[other].public, addresses[other] if other < me else None)
            for other in range(parties)
            if other != me
        }
        identity = ft.Identity.generate() if me == impostor else identities[me]
        options = {"session": b"test", "listen": listeners[me], "timeout": timeout}
        return run_over_tls(programs[me], me=me, identity=identity, peers=peers, **options)

    with ThreadPoolExecutor(parties) as pool:
        return [pool.submit(run, me) for me in range(len(programs))]


def exchange(me, body, rounds=1, at_least=None):
    others = {0, 1, 2} - {me}
    for _ in range(rounds):
        yield Send("body", dict.fromkeys(others, body))
        inbox = yield Expect("body", others, len(body), at_least)
    return inbox


@pytest.mark.parametrize(("size", "rounds"), [(0, 1), (10, 100), (20_000_000, 1)])
def test_all_parties_send_at_once(size, rounds):
    bodies = [os.urandom(size) for _ in range(3)]
    results = run_mesh([exchange(me, bodies[me], rounds) for me in range(3)])
    for me, result in enumerate(results):
        assert result.result() == {other: bodies[other] for other in {0, 1, 2} - {me}}


def test_a_party_that_leaves_is_a_dropout_at_once():
    programs = [exchange(0, b"a", 2, 1), exchange(1, b"b", 2), exchange(2, b"c")]
    results = run_mesh(programs, timeout=600)
    assert results[0].result() == {1: b"b"}
    with pytest.raises(ft.ProtocolError, match="party 2 closed its link"):
        results[1].result()


@pytest.mark.parametrize(("impostor", "cause"), [(0, "does not hold the key"), (2, "stayed away")])
def test_a_party_with_another_key_is_never_linked(impostor, cause):
    results = run_mesh([exchange(me, b"x") for me in range(3)], timeout=3, impostor=impostor)
    with pytest.raises(ft.ProtocolError, match=f"party {impostor} could not be linked.*{cause}"):
        results[1].result()
