"""Privacy budgets: the job's at each server, and each client's own account."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import falkor_torch as ft
from falkor_torch.aggregation import Spending
from tests.aggregation.federation import Federation, vector

TWO_ROUNDS = ft.Privacy(clip_norm=1, noise_multiplier=4, rounds=2)
ENDLESS = ft.Privacy(clip_norm=1, noise_multiplier=4)


def federation_with(privacy):
    return Federation(vector(0.5, 0.5), 2, stores=[None, None], privacy=privacy)


@given(st.floats(0.01, 100), st.floats(1e-12, 0.01), st.integers(1, 10**6))
def test_for_budget_gives_the_least_noise_that_meets_it(epsilon, delta, rounds):
    privacy = ft.Privacy.for_budget(epsilon=epsilon, delta=delta, rounds=rounds, clip_norm=2)
    less = ft.Privacy(clip_norm=2, noise_multiplier=privacy.noise_multiplier * (1 - 1e-6))
    assert (privacy.rounds, privacy.clip_norm) == (rounds, 2)
    assert privacy.epsilon(rounds, delta) <= epsilon < less.epsilon(rounds, delta)


def test_for_budget_agrees_with_opacus():
    from opacus.accountants.utils import get_noise_multiplier

    ours = ft.Privacy.for_budget(epsilon=3, delta=1e-5, rounds=50, clip_norm=1).noise_multiplier
    theirs = get_noise_multiplier(
        target_epsilon=3, target_delta=1e-5, sample_rate=1, steps=50, epsilon_tolerance=1e-4
    )
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_a_local_federation_and_its_copies_stop_at_the_budget():
    local = ft.LocalFederation(vector(1), 2, min_clients=2, privacy=TWO_ROUNDS, updates="changes")
    updates = [(index, vector(1), 1) for index in range(2)]
    with pytest.raises(ft.ProtocolError, match="min_clients"):  # which opens nothing
        local.aggregate(updates[:1])
    for _ in range(2):
        local.aggregate(updates)
    for each in (local, copy.deepcopy(local)):
        with pytest.raises(ft.BudgetError, match="2 rounds"):
            each.aggregate(updates)


def test_a_server_stops_at_the_budget_and_still_repeats_itself():
    federation = Federation(vector(1), 2, privacy=TWO_ROUNDS)
    cohorts = []
    for number in (5, 9, 0):
        federation.clients = [ft.Client(federation.job, c.identity) for c in federation.clients]
        cohorts.append(federation.total(federation.uploads(number)).cohort)
    first, second, third = cohorts
    shares = [federation.servers[0].share(cohort) for cohort in (first, second)]
    with pytest.raises(ft.BudgetError):
        federation.servers[0].share(third)
    assert federation.servers[0].share(first) == shares[0]


def test_a_job_with_a_coordinator_needs_a_budget():
    with pytest.raises(ft.ArgumentError, match="rounds="):
        Federation(vector(1), privacy=ENDLESS, coordinator=ft.Identity.generate().public)


def test_a_client_counts_each_set_of_tickets_whatever_the_number():
    federation = federation_with(TWO_ROUNDS)
    client, first = federation.clients[0], federation.round(0)
    for round_ in (first, federation.round(1), first):
        client.mask(round_, federation.template)
    with pytest.raises(ft.BudgetError, match="2 rounds"):
        client.mask(federation.round(0), federation.template)


def send(federation, number, *account):
    client = ft.Client(federation.job, spending=Spending(*account))
    client.mask(federation.round(number), federation.template)


def test_an_account_holds_across_restarts_and_jobs(tmp_path):
    first, second, path = federation_with(TWO_ROUNDS), federation_with(TWO_ROUNDS), tmp_path / "s"
    send(first, 0, path)
    send(second, 0, path)
    for federation in (first, second):
        with pytest.raises(ft.BudgetError, match="over all its jobs"):
            send(federation, 1, path)
    limit = ENDLESS.epsilon(4, 1e-5), 1e-5
    send(first, 1, path, *limit)
    with pytest.raises(ft.BudgetError, match="2 rounds"):
        send(first, 2, path, *limit)
    send(federation_with(ENDLESS), 0, path, *limit)
    with pytest.raises(ft.BudgetError, match="operator's limit"):
        send(second, 1, path, *limit)
    assert Spending(path).rho == 4 / (2 * 4**2)


def test_racing_clients_share_one_budget(tmp_path):
    def try_one(federation):
        try:
            send(federation, 0, tmp_path / "spent")
        except ft.BudgetError:
            return 0
        return 1

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(try_one, [federation_with(TWO_ROUNDS) for _ in range(6)])) == 2


def test_an_account_refuses_a_job_that_would_never_stop():
    with pytest.raises(ft.ArgumentError, match="epsilon= and delta="):
        send(federation_with(ENDLESS), 0, None)
    with pytest.raises(ft.BudgetError, match="adds no noise"):
        send(federation_with(None), 0, None, 1, 1e-5)
    with pytest.raises(ft.ArgumentError, match="both"):
        Spending(None, epsilon=1)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-33] + b"!" + data[-32:]])
def test_a_damaged_account_stops_the_client(tmp_path, damage):
    federation, path = federation_with(TWO_ROUNDS), tmp_path / "spent"
    send(federation, 0, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ft.StoreError, match="has spent"):
        send(federation, 1, path)


@pytest.mark.parametrize(
    ("update", "weight"),
    [(vector(math.nan, 1), 1), (vector(math.inf, 1), 0), ({}, 1), (None, 600.0)],
    ids=str,
)
def test_with_tickets_a_refused_update_is_sent_as_zeros(update, weight, caplog):
    federation = federation_with(ft.Privacy(clip_norm=1, noise_multiplier=1e-9))
    uploads = federation.uploads(0, [update, federation.template], [weight, 0.5])
    assert len({len(upload.to_bytes()) for upload in uploads}) == 1
    result = federation.open(federation.total(uploads))
    assert (result.clients, result.weight) == (2, 2)
    torch.testing.assert_close(result.mean["w"], torch.tensor([0.25, 0.25]))
    assert ("sending zeros" in caplog.text) == (weight != 0)


@pytest.mark.parametrize("privacy", [None, TWO_ROUNDS], ids=str)
@pytest.mark.parametrize("update", [None, {"module.w": torch.ones(2)}], ids=str)
def test_without_tickets_a_mistake_in_the_program_raises_and_spends_nothing(update, privacy):
    federation, spending = Federation(vector(1, 1), privacy=privacy), Spending(None)
    with pytest.raises(ft.EncodingError):
        ft.Client(federation.job, spending=spending).mask(federation.round(0), update, 600)
    assert spending.rho == 0


def test_saving_an_identity_gives_no_new_budget(tmp_path):
    federation = Federation(vector(1), 2, privacy=TWO_ROUNDS)
    for number in range(2):
        federation.open(federation.total(federation.uploads(number)))
    with pytest.raises(ft.BudgetError):
        federation.uploads(2)
    federation.stores = [tmp_path / "store"] * 2
    federation.restart()
    with pytest.raises(ft.BudgetError):
        federation.servers[0].ticket(2)


def test_a_local_client_that_is_refused_sends_zeros_too():
    local = ft.LocalFederation(vector(1), 2, min_clients=2, privacy=ENDLESS, updates="changes")
    refused = []
    updates = [(0, vector(math.nan), 1), (1, vector(1), 1)]
    result = local.aggregate(updates, on_error=lambda index, error: refused.append(index))
    assert (result.clients, refused) == (2, [0])
