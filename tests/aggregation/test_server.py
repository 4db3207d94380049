import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import falkor_torch as ft
from falkor_torch.aggregation import enrolment as enrolments
from falkor_torch.aggregation.key_table import KeyTable
from tests.aggregation.federation import Federation, sent, vector
from tests.tools import in_a_fork


def cohorts(federation, number=0):
    """Clients {1, 2, 3}, and the same without 3."""
    uploads = federation.uploads(number)
    return federation.total(uploads[:3]).cohort, federation.total(uploads[:2]).cohort


def test_one_cohort_for_each_round_number(federation):
    server, (three, two) = federation.servers[0], cohorts(federation)
    share = server.share(three)
    other_context = replace(three, round=federation.job.round(0, b"x").id)
    for second in (two, other_context, cohorts(federation)[0]):
        with pytest.raises(ft.ProtocolError, match="already answered"):
            server.share(second)
    assert server.share(sent(three)) == share


def test_an_old_cohort_under_a_new_number_gets_unrelated_masks(federation):
    server, (three, _) = federation.servers[0], cohorts(federation)
    renumbered = replace(three, round=federation.job.round(1).id)
    assert not (server.share(three).words == server.share(renumbered).words).any()


def test_racing_requests_get_one_answer(federation):
    def ask(cohort):
        try:
            return federation.servers[0].share(cohort).cohort_digest
        except ft.ProtocolError:
            return None

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(ask, cohorts(federation) * 8)) - {None}) == 1


def test_a_refused_cohort_does_not_use_up_the_round():
    federation = Federation(vector(1), clients=4, min_clients=3)
    three, two = cohorts(federation)
    members = sorted(upload.client + upload.nonce for upload in federation.uploads())
    stranger = bytes(32)
    for cohort, cause in [
        (two, "2 clients, but the job has min_clients 3"),
        (replace(two, members=b""), "0 clients"),
        (replace(two, members=b"".join([stranger, *members])), "max_clients 4"),
        (replace(two, members=stranger + two.members), f"client {'00' * 16} is not enrolled"),
        (replace(two, members=two.members + b"\xff" * 32), "is not enrolled"),
        (cohorts(Federation(vector(1)))[0], "is for job"),
    ]:
        with pytest.raises(ft.ProtocolError, match=cause):
            federation.servers[0].share(cohort)
    assert federation.servers[0].share(three).cohort_digest == three.digest


def test_a_cohort_cannot_repeat_a_client(federation):
    three, _ = cohorts(federation)
    for members in (three.members[:32] * 3, three.members[:16] + bytes(16) + three.members):
        with pytest.raises(ft.ProtocolError, match="repeats a client"):
            replace(three, members=members)


@pytest.mark.parametrize("store", [None, "store"])
def test_a_second_server_object_shares_the_record(federation, store, tmp_path):
    three, two = cohorts(federation)
    federation.servers[0].share(three)
    again = ft.Server(federation.job, federation.identities[0], store=store and tmp_path / store)
    again.enrol(*(client.enrolments()[0] for client in federation.clients))
    with pytest.raises(ft.ProtocolError, match="already answered"):
        again.share(two)


@pytest.mark.parametrize("save", [sent, copy.deepcopy])
def test_a_saved_identity_needs_a_store(federation, save):
    identity = federation.identities[0]
    for each in (save(identity), identity):
        with pytest.raises(ft.ArgumentError, match="durable store"):
            ft.Server(federation.job, each)
    with pytest.raises(ft.ArgumentError, match="durable store"):
        federation.servers[0].share(cohorts(federation)[0])


def test_a_fork_cannot_answer_beside_a_parent_that_has_no_store(federation, tmp_path):
    cohort, _ = cohorts(federation)

    def answer_with_a_store():
        server = ft.Server(federation.job, federation.identities[0], store=tmp_path / "store")
        server.enrol(*(client.enrolments()[0] for client in federation.clients))
        server.share(cohort)

    with pytest.raises(ft.ArgumentError, match="durable store"):
        in_a_fork(lambda: federation.servers[0].share(cohort))
    with pytest.raises(ft.ProtocolError, match="has no tickets"):
        in_a_fork(answer_with_a_store)
    assert federation.servers[0].share(cohort).cohort_digest == cohort.digest


def test_a_server_cannot_be_copied_and_survives_the_attempt(federation):
    with pytest.raises(ft.ArgumentError, match="cannot be copied"):
        copy.deepcopy(federation.servers[0])
    assert federation.open(federation.total(federation.uploads())).clients == 4


def test_a_saved_identity_answers_no_round_without_tickets(federation, tmp_path):
    three, two = cohorts(federation)
    federation.servers[0].share(three)
    restarted = ft.Server(federation.job, sent(federation.identities[0]), store=tmp_path / "s")
    restarted.enrol(*(client.enrolments()[0] for client in federation.clients))
    with pytest.raises(ft.ProtocolError, match=r"server.ticket\(number\)"):
        restarted.share(two)


def test_bad_arguments(federation):
    job, identity = federation.job, federation.identities[0]
    for call, cause in [
        (lambda: ft.Server(job, ft.Identity.generate()), "not one of the job's servers"),
        (lambda: ft.Server(job, identity.public), "Identity, not PublicIdentity"),
        (lambda: ft.Server(job, identity, store=":memory:"), "durable"),
        (lambda: ft.Server(job, identity, store=""), "durable"),
        (lambda: ft.Server(job, identity, device="meta"), "'cpu' or 'cuda'"),
        (lambda: ft.Server(job, identity, device="gpu"), "'cpu' or 'cuda'"),
        (lambda: ft.Server(job, identity, device="cuda:99"), "does not exist"),
    ]:
        with pytest.raises(ft.ArgumentError, match=cause):
            call()


def test_enrolments_are_bound_to_job_server_and_client(federation):
    server, client = federation.servers[0], ft.Client(federation.job)
    own, for_other_server = client.enrolments()
    twin_job = ft.Job(federation.template, federation.job.servers, min_clients=2)
    for_twin_job = ft.Client(twin_job, client.identity).enrolments()[0]
    thief = ft.Identity.generate()
    context = b"falkor/v1/enrolment" + own.job_digest + own.server + thief.signing_key
    stolen = replace(own, signing_key=thief.signing_key, signature=thief.sign(context + own.sealed))
    for enrolment, cause in [
        (for_other_server, "is for server"),
        (for_twin_job, "is for job"),
        (replace(for_other_server, server=own.server), "signature"),
        (replace(for_twin_job, job_digest=own.job_digest), "signature"),
        (replace(own, sealed=own.sealed[::-1]), "signature"),
        (stolen, "for another party"),
    ]:
        with pytest.raises(ft.ProtocolError, match=cause):
            server.enrol(enrolment)


def test_enrolling_again_is_harmless_but_a_secret_cannot_change(federation, monkeypatch):
    federation.enrol(federation.clients[0])
    monkeypatch.setattr(enrolments, "shared_secret", lambda *_: bytes(48))
    with pytest.raises(ft.ProtocolError, match="another secret"):
        federation.enrol(federation.clients[0])
    assert federation.open(federation.total(federation.uploads())).clients == 4


def test_clients_may_join_between_rounds(federation):
    federation.open(federation.total(federation.uploads(0)))
    federation.clients[1] = ft.Client(federation.job)
    federation.enrol(federation.clients[1])
    mean = federation.open(federation.total(federation.uploads(1))).mean
    assert torch.equal(mean["w"], federation.template["w"])


def mostly_zeros(size):
    return st.lists(st.sampled_from([0, 0, 32, 255]), min_size=size, max_size=size).map(bytes)


@given(st.dictionaries(mostly_zeros(16), mostly_zeros(48), min_size=1), st.integers(0, 9))
def test_zero_bytes_do_not_confuse_the_key_table(secrets, split):
    table, pairs = KeyTable(), list(map(b"".join, secrets.items()))
    table.extend(b"".join(pairs[:split]))
    table.extend(b"".join(pairs[split:]))
    members = b"".join(client + bytes(16) for client in sorted(secrets))
    cohort = ft.Cohort(None, members)
    assert cohort.clients == sorted(secrets)
    assert table.secrets_of(cohort.ids()).tobytes() == b"".join(map(secrets.get, sorted(secrets)))
