"""Whole rounds between real processes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

import falkor_torch as ft
from falkor_torch import cli
from falkor_torch.services import Phase, RemoteClient
from tests.services.parties import (
    LEAVES,
    MODEL,
    alter_replies,
    ask,
    assert_mean_of,
    eventually,
    leaves_of,
    send,
    take_part,
    update,
    upload_of,
)


@pytest.mark.parametrize("tree", [{}, {"inner": "root", "a": "inner", "b": "inner", "c": "root"}])
def test_training_loops_follow_the_coordinator(deploy, tree):
    cluster, clients = deploy(6, servers=3, tree=tree)

    def train(index):
        seen = []
        for round_ in clients[index].rounds():
            seen.append((round_.number, int(round_.model["steps"])))
            assert clients[index].submit(round_, update(index), index + 1)
        assert_mean_of(clients[index].result(round_), range(6))
        return seen

    with ThreadPoolExecutor(6) as pool:
        loops = pool.map(train, range(6))
        for number in range(3):
            model = {**MODEL, "steps": torch.tensor(10 + number)}
            assert_mean_of(cluster.coordinator.run_round(model, deadline=600), range(6))
        cluster.coordinator.finish()
        assert list(loops) == [[(0, 10), (1, 11), (2, 12)]] * 6


def test_a_round_closes_at_a_count_a_deadline_or_a_call(deploy):
    cluster, clients = deploy(tree=LEAVES)
    coordinator = cluster.coordinator
    coordinator.open_round(MODEL, deadline=600, count=2)
    late = clients[3].next_round()
    take_part(clients, [0, 1])
    assert_mean_of(coordinator.result(), [0, 1])
    assert clients[3].submit(late, update(3)) is False

    coordinator.open_round(MODEL, deadline=600)
    take_part(clients, [0, 2, 3])
    eventually(lambda: coordinator.status().clients == 3)
    coordinator.close_round()
    assert_mean_of(coordinator.result(), [0, 2, 3])

    with pytest.raises(ft.ProtocolError, match=r"round 2 failed: 0 clients .* min_clients 2"):
        coordinator.run_round(MODEL, deadline=0.1)
    assert_mean_of(coordinator.result(1), [0, 2, 3])


def test_one_round_runs_at_a_time(deploy):
    cluster, clients = deploy()
    coordinator = cluster.coordinator
    coordinator.open_round(MODEL, deadline=600)
    for model in (MODEL, update(1)):
        with pytest.raises(ft.ProtocolError, match=r"0 is still open.*result\(\).*cancel_round"):
            coordinator.open_round(model, deadline=600)
    with pytest.raises(ft.NetworkError, match="still waiting"):
        coordinator.result(timeout=0.1)
    coordinator.cancel_round()
    with pytest.raises(ft.ProtocolError, match="cancelled"):
        coordinator.result()
    coordinator.open_round(MODEL, deadline=600, clients=[c.identity.id for c in clients[1:3]])
    with pytest.raises(ft.NetworkError, match="still waiting"):
        clients[0].next_round(timeout=0.3)
    take_part(clients, [1, 2])
    assert_mean_of(coordinator.result(), [1, 2])


def test_each_client_has_one_leaf_and_the_leaves_share_max_clients(deploy):
    cluster, clients = deploy(6, tree=LEAVES, max_clients=3)
    cluster.coordinator.open_round(MODEL, deadline=600)
    leaves = leaves_of(cluster, clients)
    for other in {"root", *LEAVES} - {leaves[0]}:
        status, text = send(cluster, 0, upload_of(cluster, 0), other)
        assert (status, cluster.addresses[leaves[0]] in text) == (403, True)
    counted = [i for i in range(6) if send(cluster, i, upload_of(cluster, i), leaves[i])[0] == 200]
    assert len(counted) == 3
    assert_mean_of(cluster.coordinator.result(), counted)


def test_revoked_and_half_enrolled_clients_block_nothing(deploy, tmp_path):
    cluster, clients = deploy()
    newcomer = ft.Identity.generate()
    with (tmp_path / "server-0.roster").open("a") as roster:
        roster.write(f"\n{newcomer.id.hex()}  # on one roster only\n")
    with pytest.raises(ft.ProtocolError, match="not on the roster of server 1"):
        RemoteClient(cluster.job, newcomer, cluster.addresses["root"]).join()

    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, [0])
    command = ["revoke", str(tmp_path / "server-1.toml"), clients[0].identity.id.hex()]
    assert CliRunner().invoke(cli.main, command).exit_code == 0
    take_part(clients, [1, 2, 3])
    assert_mean_of(cluster.coordinator.result(), range(4))

    cluster.coordinator.open_round(MODEL, deadline=600)
    with pytest.raises(ft.ProtocolError, match="has been revoked"):
        clients[0].next_round()
    assert send(cluster, 0, upload_of(cluster, 0, 1))[0] == 403

    def fetch(path):
        return ask(cluster, "root", clients[0].identity, "GET", f"/v1/rounds/{path}")[0]

    assert [fetch("0/result"), fetch("1/result"), fetch("1/model")] == [200, 403, 403]
    take_part(clients, [1, 2, 3])
    assert_mean_of(cluster.coordinator.result(), [1, 2, 3])
    assert fetch("1/result") == 403
    cluster.coordinator.open_round(MODEL, deadline=600)
    assert fetch("1/result") == 403


def test_a_result_is_for_all_that_its_own_round_admitted(deploy):
    cluster, clients = deploy()
    ids = [client.identity.id for client in clients]
    cluster.coordinator.open_round(MODEL, deadline=600, count=2, clients=ids[:3])
    round_ = clients[2].next_round()
    take_part(clients, [0, 1])
    cluster.coordinator.result()
    cluster.coordinator.open_round(MODEL, deadline=600)
    assert_mean_of(clients[2].result(round_), [0, 1])
    with pytest.raises(ft.ProtocolError, match="admitted to its round"):
        clients[3].result(round_)


def test_a_client_refuses_a_model_that_the_round_is_not_bound_to(deploy, monkeypatch):
    cluster, clients = deploy()
    cluster.coordinator.open_round(MODEL, deadline=600)
    alter_replies(monkeypatch, "/model")
    with pytest.raises(ft.ProtocolError, match="not the one that round 0 is bound to"):
        clients[0].next_round()


def test_a_restarted_client_skips_the_round_that_it_is_in(deploy):
    cluster, clients = deploy()
    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, [0])
    with pytest.raises(ft.NetworkError, match="still waiting"):
        cluster.client(0).next_round(timeout=0.3)


def test_calls_block_inside_a_running_event_loop(deploy):
    cluster, _ = deploy()

    async def as_in_a_notebook():
        return cluster.coordinator.status().phase

    assert asyncio.run(as_in_a_notebook()) is Phase.IDLE


def test_health_metrics_and_a_clean_stop(deploy):
    cluster, clients = deploy(tree=LEAVES)
    cluster.coordinator.open_round(MODEL, deadline=600)
    take_part(clients, [0])
    eventually(lambda: cluster.coordinator.status().clients == 1)
    families = text_string_to_metric_families(ask(cluster, "root", None, "GET", "/metrics")[1])
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert (values["falkor_round_clients"], values["falkor_funnels"]) == (1, 2)
    for name in cluster.processes:
        assert ask(cluster, name, None, "GET", "/health") == (200, "ok\n")
    for process in cluster.processes.values():
        process.terminate()
    for name, process in cluster.processes.items():
        process.join(30)
        assert (process.exitcode, cluster.log(name).split()[-1]) == (0, "stopped")


def test_clients_that_start_after_a_finished_run_wait_for_the_next(deploy, caplog):
    cluster, clients = deploy(2)
    cluster.coordinator.finish()
    with ThreadPoolExecutor(2) as pool:
        rounds = pool.map(lambda client: client.next_round(timeout=60), clients)
        eventually(lambda: caplog.text.count("waiting for the next") == 2)
        cluster.coordinator.open_round(MODEL, deadline=600)
        assert [round_.number for round_ in rounds] == [0, 0]


def test_a_result_has_the_module_versions_of_the_global_model(deploy):
    state = torch.nn.BatchNorm1d(2).state_dict()
    cluster, clients = deploy(2, dict(state))
    cluster.coordinator.open_round(state, deadline=600)
    for client in clients:
        client.submit(client.next_round(), state)
    assert cluster.coordinator.result().mean._metadata == state._metadata
