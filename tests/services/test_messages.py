"""The services' own decoders, and the sums that a plan does."""

import contextlib
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import falkor_torch as ft
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.services import tensor_files
from falkor_torch.services.funnel.receipts import Receipts
from falkor_torch.services.messages import (
    Checkpoint,
    Heartbeat,
    Invitation,
    Node,
    Phase,
    Places,
    Plan,
    Receipt,
    Status,
)
from falkor_torch.services.tensor_files import ModelHead, TensorFile
from falkor_torch.storage import blobs
from tests.services.parties import write_model

NODE = Node(id=b"\xff" * 16, parent=bytes(16), address="[::1]:1")
NOTICES = [
    Heartbeat(token=b"t", nodes=(NODE,), number=3, clients=9),
    Status(number=3, context=b"\0", phase=Phase.OPEN, clients=1, funnels=(NODE,), detail="é"),
    Places(serial=2, count=None),
    Receipt(nonce=bytes(16)),
    Checkpoint(cohort=bytes(32), sections=4, checksums=(-1, 2**63 - 1), crc32=7),
    Invitation(action="train", number=2**63 - 1, leaf=NODE),
    Plan(number=1, admitted=bytes(range(32)), nodes=(NODE,), deadline=1.5),
]


@pytest.mark.parametrize("notice", NOTICES, ids=lambda notice: type(notice).__name__)
@given(st.data())
def test_a_damaged_notice_is_refused_or_is_another_notice(notice, data):
    text, kind = notice.to_bytes(), type(notice)
    assert kind.from_bytes(text) == notice
    at = data.draw(st.integers(0, len(text)))
    with contextlib.suppress(ft.ProtocolError):
        found = kind.from_bytes(text[:at] + data.draw(st.binary(max_size=3)) + text[at + 1 :])
        assert kind.from_bytes(found.to_bytes()) == found


@pytest.mark.parametrize("in_memory", [0, 2**20])
def test_a_model_of_any_form_arrives_whole(monkeypatch, in_memory):
    monkeypatch.setattr(blobs, "IN_MEMORY_BYTES", in_memory)
    monkeypatch.setattr(tensor_files, "_PIECE_BYTES", 7)
    tied = torch.randn(3, 4)
    state = torch.nn.BatchNorm1d(2).state_dict()
    state.update(a=tied, b=tied.T, c=tied[::2, 0], d=torch.empty(0, 3), e=tied.bfloat16())
    state.update(
        f=torch.randn(2, dtype=torch.complex128).conj(), g=tied > 0, h=tied[0, :1].expand(5)
    )
    copy = TensorFile.open(ModelHead, write_model(state).blob).state_dict()
    torch.testing.assert_close(copy, state, rtol=0, atol=0)
    assert (list(copy), copy._metadata) == (list(state), state._metadata)


@given(st.data())
def test_a_damaged_model_is_refused_or_is_another_model(data):
    whole = bytes(write_model(torch.nn.BatchNorm1d(2).state_dict()).blob.view())
    at = data.draw(st.integers(0, len(whole)))
    damaged = (
        whole[:at]
        + data.draw(st.binary(max_size=2))
        + whole[at + 1 :][: data.draw(st.integers(0, 2000))]
    )
    blob = blobs.MemoryBlob(len(damaged))
    blob.write(damaged, 0)
    with contextlib.suppress(ft.ProtocolError):
        state = TensorFile.open(ModelHead, blob).state_dict()
        assert sum(tensor.nbytes for tensor in state.values()) < len(damaged)


@given(st.integers(1, 5), st.integers(5, 20))
def test_the_leaves_share_the_clients_evenly(leaves, clients):
    nodes = [Node(id=bytes([n]), parent=b"root", address="a:1") for n in range(leaves)]
    ids = [bytes([n]) + bytes(15) for n in range(clients)]
    plan = Plan(admitted=ClientSet.of(ids).packed, nodes=nodes)
    dealt = Counter(plan.leaf_of(client).id for client in ids)
    assert (len(dealt), max(dealt.values()) - min(dealt.values()) <= 1) == (leaves, True)


@given(st.lists(st.sets(st.integers(0, 4)), max_size=5))
def test_receipts_are_right_for_each_clients_last_round_and_later_ones(cohorts):
    receipts, ids = Receipts(since=1), [bytes([n]) + bytes(15) for n in range(5)]
    for number, cohort in enumerate(cohorts, 1):
        nonce = bytes([number]) + bytes(15)
        receipts = receipts.after(number, b"".join(ids[n] + nonce for n in cohort))
    for n, client in enumerate(ids):
        assert not receipts.of(client, 0).known
        for number, cohort in enumerate(cohorts, 1):
            expected = Receipt(nonce=bytes([number]) + bytes(15) if n in cohort else None)
            if any(n in later for later in cohorts[number:]):
                expected = Receipt(known=False)
            assert receipts.of(client, number) == expected
