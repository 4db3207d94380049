"""A deployed job with privacy: what is clipped, the budget, and what a client never shows."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import falkor_torch as ft
from falkor_torch.services import RemoteClient
from falkor_torch.storage import files

START = {"w": torch.tensor([100.0, -50.0])}
MOVED = {"w": START["w"] + torch.tensor([3.0, 4.0])}


def faint(rounds):
    privacy = ft.Privacy(clip_norm=1, noise_multiplier=1e-6, rounds=rounds)
    return {"privacy": privacy, "updates": "models"}


def assert_moved_by(result, clients):
    """Of two clients, so many sent a change that was clipped, and the others zeros."""
    expected = START["w"] + torch.tensor([0.6, 0.8]) * clients / 2
    assert result.clients == 2
    torch.testing.assert_close(result.mean["w"], expected, rtol=0, atol=1e-4)


def test_no_failure_of_a_client_shows(deploy, caplog):
    cluster, (failing, other) = deploy(2, START, **faint(9))

    def diverge():
        assert failing.submit(failing.next_round(), {"w": torch.full((2,), torch.nan)})

    def raise_in_the_loop():
        def loop():
            for _ in failing.rounds():
                raise ZeroDivisionError

        with pytest.raises(ZeroDivisionError):
            loop()

    def skip():
        failing.next_round()
        with pytest.raises(ft.NetworkError):
            failing.next_round(timeout=0)

    for fail in (diverge, raise_in_the_loop, skip):
        cluster.coordinator.open_round(START, deadline=600)
        caplog.clear()
        fail()
        assert "sending zeros" in caplog.text
        assert other.submit(next(other.rounds()), MOVED, 600)
        assert_moved_by(cluster.coordinator.result(timeout=60), 1)


def test_take_part_outlives_errors_and_the_servers_stop_at_the_budget(deploy):
    cluster, clients = deploy(2, START, **faint(2))

    def train(round_):
        round_.model["w"] += torch.tensor([3.0, 4.0])  # in place
        return round_.model, 600 // round_.number

    with ThreadPoolExecutor(2) as pool:
        loops = [pool.submit(client.take_part, train) for client in clients]
        for senders in (0, 2):
            assert_moved_by(cluster.coordinator.run_round(START, deadline=600), senders)
        with pytest.raises(ft.BudgetError, match="2 rounds"):
            cluster.coordinator.open_round(START, deadline=600)
        cluster.coordinator.finish()
        assert [loop.result() for loop in loops] == [None, None]


def test_a_client_holds_to_its_own_limit_across_restarts(deploy, tmp_path):
    privacy = ft.Privacy(clip_norm=1, noise_multiplier=5, rounds=9)
    cluster, _ = deploy(2, START, privacy=privacy, updates="models")
    identity, key, root = cluster.client_identities[0], tmp_path / "key", cluster.addresses["root"]
    files.write_whole(key, identity.to_buffers())

    def start():
        limit = {"epsilon": privacy.epsilon(1, 1e-5), "delta": 1e-5}
        return RemoteClient(cluster.job, key, root, trust=[tmp_path / "server-1.pub"], **limit)

    cluster.coordinator.open_round(START, deadline=600)
    assert (client := start()).submit(client.next_round(), MOVED)
    cluster.coordinator.cancel_round()
    cluster.coordinator.open_round(START, deadline=600)
    with pytest.raises(ft.BudgetError, match="operator's limit"):
        start().next_round()
    with pytest.raises(ft.ArgumentError, match="spending="):
        RemoteClient(cluster.job, identity, root)
    with pytest.raises(ft.ArgumentError, match="none of the job's servers"):
        RemoteClient(cluster.job, key, root, trust=[tmp_path / "root.pub"])


def test_a_model_that_cannot_be_taken_off_opens_no_round(deploy):
    cluster, _ = deploy(2, START, **faint(1))
    with pytest.raises(ft.ProtocolError, match="has no 'w'"):
        cluster.coordinator.open_round({"v": START["w"]}, deadline=600)
    assert cluster.coordinator.status().number == -1
