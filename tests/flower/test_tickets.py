"""A helper answers each round once, whatever happens to its files."""

import dataclasses
import shutil

import pytest
from flwr.serverapp.strategy import FedAvg

import falkor_torch as ft
from falkor_torch.flower import messages
from tests.aggregation.federation import vector
from tests.flower.federation import Federation
from tests.tools import ROOT

OLD = ROOT / "tests/stored/v1/deployment"


def lose_store(folder):
    for path in folder.glob("store-0.sqlite*"):
        path.unlink()


@pytest.mark.parametrize("loses_store", [False, True])
@pytest.mark.parametrize("reboots", [False, True])
def test_a_helper_answers_one_cohort_a_round(tmp_path, reboot, loses_store, reboots):
    federation = Federation(tmp_path, helpers=1)
    federation.train()
    (request,) = federation.requests("share")
    first, again = (messages.vector(federation.answer(request), ft.Share) for _ in range(2))
    assert first == again
    if loses_store:
        lose_store(tmp_path)
    if reboots:
        reboot()
    cohort = ft.Cohort.from_bytes(request.content["falkor"]["cohort"])
    request.content["falkor"]["cohort"] = ft.Cohort(cohort.round, cohort.members[32:]).to_bytes()
    expected = "does not hold the unspent ticket" if loses_store else "already answered"
    assert expected in federation.answer(request).error.reason


def test_a_run_loses_no_round_with_a_helpers_store(tmp_path):
    federation = Federation(tmp_path)
    model = federation.train(rounds=3, inner=FedAvg(), between=lambda *_: lose_store(tmp_path))
    assert model == vector(3)
    assert list(federation.result.evaluate_metrics_clientapp) == [1, 2, 3]
    assert len(federation.requests("ticket")) == 4  # from two helpers, for two jobs


def test_a_helpers_reboot_costs_one_round(tmp_path, reboot):
    federation = Federation(tmp_path)
    assert federation.train(rounds=3, between=lambda n, _: reboot() if n == 1 else None) == vector(
        2
    )
    assert "does not hold the unspent ticket" in federation.strategy.failures[2]


def test_a_damaged_store_is_found_before_anyone_trains(tmp_path, caplog):
    federation = Federation(tmp_path)
    (tmp_path / "store-0.sqlite").write_bytes(b"not a database" * 100)
    assert "gave no ticket" in federation.fail()
    assert "store-0.sqlite" in caplog.text
    assert not federation.requests("upload")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda fields: fields.update(tickets=[]), "has no tickets"),
        (lambda fields: fields.update(tickets=fields["tickets"][:1]), "one ticket from each"),
        (lambda fields: fields.update(job=(OLD / "job").read_bytes()), "an old format"),
    ],
)
def test_a_client_refuses_a_round_that_could_be_answered_twice(tmp_path, change, reason):
    federation = Federation(tmp_path)
    federation.train()
    request = federation.requests("upload")[0]
    change(request.content["falkor"])
    assert reason in federation.answer(request).error.reason


def test_a_helper_and_its_pins_from_before_there_were_signed_keys(tmp_path):
    federation = Federation(tmp_path, helpers=1)
    for old, new in [("key", "helper-0.key"), ("pub", "helper-0.pub"), ("store", "store-0.sqlite")]:
        shutil.copy(OLD / f"server-0.{old}", tmp_path / new)
    (tmp_path / "helper-0.key").chmod(0o600)
    assert federation.train(rounds=2) == vector(2)


def test_a_pin_is_compared_whole(tmp_path):
    federation, pin = Federation(tmp_path), tmp_path / "helper-1.pub"
    other_key = ft.Identity.generate().public.x25519_key
    true = ft.PublicIdentity.from_bytes(pin.read_bytes())
    same_id = dataclasses.replace(true, x25519_key=other_key, signature=None)
    pin.write_bytes(same_id.to_bytes())
    assert f"lack the helper {same_id.label}" in federation.fail()
