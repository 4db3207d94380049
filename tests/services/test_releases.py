"""Work on shares and noise, between real servers and a real dealer."""

import time

import pytest
import torch

import falkor_torch as ft
from falkor_torch import mpc
from tests.services.parties import ask, lose_ticket

TEMPLATE = {"w": torch.zeros(5000, dtype=torch.float64)}


def submit_all(clients, updates):
    for client, update in zip(clients, updates, strict=True):
        assert client.submit(client.next_round(timeout=60), update)


def on_the_grid(*shape):
    return torch.randint(-1000, 1000, shape).double() / 1024


def test_fedadam_counts_each_round_once_whoever_is_killed(deploy, rng):
    release = mpc.FedAdam(lr=0.1, beta1=0.9, beta2=0.99, tau=1e-3)
    cluster, clients = deploy(2, TEMPLATE, servers=3, release=release, updates="changes")
    m, v = 0, 1e-6
    for victim in (None, "server-0", "dealer", "server-2", "root"):
        updates = on_the_grid(2, 5000)
        cluster.coordinator.open_round(TEMPLATE, deadline=600)
        submit_all(clients, [{"w": update} for update in updates])
        if victim:
            time.sleep(rng.uniform(0.05, 0.5))
            cluster.kill(victim)
            cluster.start(victim)
        result = cluster.coordinator.result(timeout=120)
        m, v = 0.9 * m + 0.1 * updates.mean(0), 0.99 * v + 0.01 * updates.mean(0) ** 2
        torch.testing.assert_close(result.step["w"], 0.1 * m / (v.sqrt() + 1e-3), rtol=0, atol=1e-8)
    with pytest.raises(AttributeError, match="hides the mean"):
        _ = result.mean

    root, cohort = cluster.identities["root"], ft.Funnel(cluster.job.round(9)).close().cohort
    assert (
        "no server hands out"
        in ask(cluster, "server-0", root, "PUT", "/v1/cohort", cohort.to_bytes())[1]
    )
    assert ask(cluster, "dealer", root, "GET", "/v1/links/x")[0] == 403
    assert ask(cluster, "server-0", cluster.identities["dealer"], "GET", "/v1/releases/x")[0] == 403


def test_an_optimiser_never_starts_afresh_on_new_machines(deploy, tmp_path):
    cluster, clients = deploy(2, TEMPLATE, release=mpc.FedAdam(), updates="models")
    cluster.coordinator.open_round(TEMPLATE, deadline=600)
    submit_all(clients, [TEMPLATE] * 2)
    assert not cluster.coordinator.result(timeout=120).step["w"].any()
    cluster.kill(*cluster.servers)
    for name in cluster.servers:
        (tmp_path / f"{name}.store").unlink()
        lose_ticket(cluster, name)
    cluster.start(*cluster.servers)
    with pytest.raises(ft.ProtocolError, match="start a new job"):
        cluster.coordinator.open_round(TEMPLATE, deadline=600)


def test_a_singular_hessian_fails_its_round_alone(deploy):
    gradient, rows = on_the_grid(4), on_the_grid(9, 4)
    good = {"gradient": gradient, "hessian": rows.T @ rows}
    cluster, clients = deploy(2, good, release=mpc.Newton(ridge=0))
    cluster.coordinator.open_round(good, deadline=600)
    submit_all(clients, [{**good, "hessian": torch.ones(4, 4).double()}] * 2)
    with pytest.raises(ft.ProtocolError, match=r"round 0 failed.*Hessian"):
        cluster.coordinator.result(timeout=120)
    cluster.coordinator.open_round(good, deadline=600)
    submit_all(clients, [good] * 2)
    step = cluster.coordinator.result(timeout=120).step["gradient"]
    torch.testing.assert_close(
        step, torch.linalg.solve(good["hessian"], gradient), rtol=0, atol=1e-8
    )


def test_each_server_adds_its_noise(deploy):
    privacy = ft.Privacy(clip_norm=1, noise_multiplier=2, rounds=1)
    cluster, clients = deploy(2, TEMPLATE, privacy=privacy, updates="models")
    cluster.coordinator.open_round(TEMPLATE, deadline=600)
    submit_all(clients, [TEMPLATE] * 2)
    assert float(cluster.coordinator.result().mean["w"].std()) == pytest.approx(2**0.5, rel=0.08)
