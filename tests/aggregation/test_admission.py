"""Whom a server counts: rosters, revocation and open rounds."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import falkor_torch as ft
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.aggregation.roster import read_roster
from tests.aggregation.federation import Federation, sent, vector

A, B = "0123456789abcdef" * 2, "f0" * 15 + "00"
ID_SETS = st.sets(
    st.sampled_from([bytes([a]) + bytes(14) + bytes([b]) for a in (0, 9) for b in (0, 1, 255)])
)


@pytest.fixture
def federation(tmp_path):
    return Federation(vector(1, 2), stores=[tmp_path / "store"] * 2)


def test_a_revoked_client_stays_out_after_a_restart(federation, tmp_path):
    revoked, *others = federation.clients
    federation.servers[0].revoke(revoked.id)
    server = ft.Server(federation.job, sent(federation.identities[0]), store=tmp_path / "store")
    assert set(server.enrolled()) == {client.id for client in others}
    with pytest.raises(ft.ProtocolError, match="has been revoked"):
        server.enrol(revoked.enrolments()[0])
    uploads = federation.uploads()
    with pytest.raises(ft.ProtocolError, match=f"does not admit client {revoked.id.hex()}"):
        server.share(federation.total(uploads).cohort)
    assert federation.open(federation.total(uploads[1:])).clients == 3


def test_revocation_does_not_block_the_open_round_or_change_an_answer(federation):
    server, job = federation.servers[0], federation.job
    assert len(server.open_round(job.round(0))) == 4
    server.revoke(federation.clients[0].id)
    total = federation.total(federation.uploads())
    share = server.share(total.cohort)
    assert len(server.open_round(job.round(1))) == 3
    assert server.share(total.cohort) == share
    with pytest.raises(ft.ProtocolError, match="does not admit"):
        server.share(federation.total(federation.uploads(1)).cohort)
    with pytest.raises(ft.ProtocolError, match="already answered"):
        server.open_round(job.round(0))


def test_the_roster_holds_at_enrolment_and_at_each_round(federation, tmp_path):
    roster = {client.id for client in federation.clients[1:]}
    identity, store = federation.identities[0], tmp_path / "store"
    server = ft.Server(federation.job, identity, store=store, roster=lambda: roster)
    with pytest.raises(ft.ProtocolError, match="not on the roster"):
        server.enrol(ft.Client(federation.job).enrolments()[0])
    with pytest.raises(ft.ProtocolError, match="does not admit"):
        server.share(federation.total(federation.uploads()).cohort)
    assert set(server.enrolled()) == roster


def test_another_mask_sum_gives_the_same_share(federation, tmp_path):
    identity, store = federation.identities[0], tmp_path / "store"
    server = ft.Server(federation.job, identity, store=store, mask_sum=ft.mask_sum)
    cohort = federation.total(federation.uploads()).cohort
    assert server.share(cohort) == federation.servers[0].share(cohort)


@given(ID_SETS, ID_SETS)
def test_client_sets_agree_with_python(first, second):
    ours, other = ClientSet.of(first), ClientSet.of(second)
    assert list(ours & other) == sorted(first & second)
    assert list(ours - other) == sorted(first - second)
    assert all((client in ours) == (client in first) for client in second)


@given(st.binary(max_size=50))
def test_any_bytes_are_a_sorted_set_or_refused(data):
    try:
        clients = ClientSet(data)
    except ft.ProtocolError:
        return
    assert b"".join(sorted(set(clients))) == data


@pytest.mark.parametrize(
    "text", [f"{A}\n{B}", f"\ufeff# sites\r\n\r\n {A.upper()}\t# Genève\r\n{B}\xa0\r{A}\n"]
)
def test_rosters_as_people_save_them(text, tmp_path):
    (tmp_path / "roster").write_bytes(text.encode())
    assert read_roster(tmp_path / "roster") == {bytes.fromhex(A), bytes.fromhex(B)}


def test_a_remark_in_a_roster_may_be_in_any_encoding(tmp_path):
    (tmp_path / "roster").write_bytes(f"{A} # Genève\n{B} # \x00\x85\xe2".encode("latin-1"))
    assert read_roster(tmp_path / "roster") == {bytes.fromhex(A), bytes.fromhex(B)}


@pytest.mark.parametrize("has_roster", [False, True])
def test_a_revocation_outlives_the_store(federation, tmp_path, has_roster):
    roster = tmp_path / "roster.txt" if has_roster else None
    (tmp_path / "roster.txt").write_text("\n".join(each.id.hex() for each in federation.clients))
    revoked, other, *_ = federation.clients

    def start(store):
        identity = sent(federation.identities[0])
        return ft.Server(federation.job, identity, store=tmp_path / store, roster=roster)

    start("store").revoke(revoked.id)
    assert len(list(tmp_path.glob("roster.txt.revoked-*"))) == has_roster
    server = start("new store")
    server.enrol(other.enrolments()[0])
    with pytest.raises(ft.ProtocolError, match="has been revoked"):
        server.enrol(revoked.enrolments()[0])


@pytest.mark.parametrize("kept", [slice(0), slice(-76), slice(1, None)], ids=str)
def test_a_damaged_file_of_revocations_is_refused_and_the_store_rewrites_it(
    federation, tmp_path, kept
):
    roster, identity = tmp_path / "roster", federation.identities[0]
    roster.write_text(federation.clients[0].id.hex())

    def start():
        return ft.Server(federation.job, identity, store=tmp_path / "store", roster=roster)

    start().revoke(federation.clients[0].id)
    (file,) = tmp_path.glob("roster.revoked-*")
    whole = file.read_bytes()
    (tmp_path / "store").unlink()
    start()
    file.write_bytes(whole[kept])
    with pytest.raises(ft.StoreError, match="damaged"):
        start()
    file.unlink()
    start()
    assert file.read_bytes() == whole


def test_a_revocation_holds_for_a_store_from_before_it(federation, tmp_path):
    backup = (tmp_path / "store").read_bytes()
    federation.servers[0].revoke(federation.clients[0].id)
    (tmp_path / "store").write_bytes(backup)
    federation.restart()
    assert federation.clients[0].id not in federation.servers[0].enrolled()
    with pytest.raises(ft.ProtocolError, match="does not admit"):
        federation.servers[0].share(federation.total(federation.uploads()).cohort)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (f"{A}\n{B[1:]}".encode(), "roster, line 2.*31 characters"),
        (A.encode("utf-16"), "line 1.*UTF-8"),
    ],
)
def test_a_mistake_in_a_roster_is_named(data, cause, tmp_path):
    (tmp_path / "roster").write_bytes(data)
    with pytest.raises(ft.ArgumentError, match=cause):
        read_roster(tmp_path / "roster")
