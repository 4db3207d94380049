"""Every decoder, on good, damaged and hostile bytes."""

import contextlib
import hashlib
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import falkor_torch as ft
from falkor_torch import wire
from falkor_torch.aggregation.spending import Spent, SpentRounds
from falkor_torch.aggregation.ticket_slot import SlotState
from falkor_torch.services.tensor_files import ModelHead, ResultHead
from tests.aggregation.federation import Federation


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    stores = [tmp_path_factory.mktemp("wire") / "store"] * 2
    federation = Federation({"w": torch.ones(2, 3), "n": torch.tensor(1)}, stores=stores)
    uploads = federation.uploads(3, context=b"context", model=federation.template)
    total = federation.total(uploads)
    found = [federation.job, federation.job.servers[0], federation.clients[0].enrolments()[0]]
    found += [
        uploads[0],
        total,
        total.cohort,
        federation.shares(total)[0],
        federation.identities[0],
        ModelHead(federation.job.layout),
        ResultHead(federation.job.layout, 3, 2, 7),
        federation.servers[1].ticket(4),
        SlotState(3, bytes(16), bytes(32), 2),
        SpentRounds((Spent(bytes(32), bytes(32), 0.5),)),
    ]
    return {message.KIND: message for message in found}


@pytest.fixture(scope="module", params=wire.Kind, ids=str)
def message(request, messages):
    return messages[request.param]


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview])
def test_round_trip(message, form):
    data = message.to_bytes()
    copy = type(message).from_bytes(form(data))
    assert copy == message
    assert copy.to_bytes() == data
    assert len(repr(copy)) < 120


def test_every_cut_is_refused(message):
    data = message.to_bytes()
    for size in range(len(data)):
        with pytest.raises(ft.ProtocolError, match="truncated"):
            type(message).from_bytes(data[:size])


def test_padding_is_refused(message):
    with pytest.raises(ft.ProtocolError, match="8 extra bytes"):
        type(message).from_bytes(message.to_bytes() + bytes(8))


def test_other_kinds_and_versions_are_named(message, messages):
    data = message.to_bytes()
    others = [(other.to_bytes(), f"got '{other.KIND}'") for other in messages.values()]
    for wrong, cause in [
        *(pair for pair in others if pair[0] != data),
        (data[:6] + b"\x09\x00" + data[8:], "version 9"),
        (data[:4] + b"\xff\x00" + data[6:], "unknown"),
        (data.hex().encode(), "does not start with FLKR"),
    ]:
        with pytest.raises(ft.ProtocolError, match=cause):
            type(message).from_bytes(wrong)
    with pytest.raises(ft.ArgumentError, match="takes bytes, not str"):
        type(message).from_bytes(data.hex())


@given(st.lists(st.tuples(st.integers(8, 160) | st.integers(0, 5000), st.binary(max_size=8))))
def test_edited_bytes_are_refused_or_decode_to_themselves(message, edits):
    data = bytearray(message.to_bytes())
    for place, patch in edits:
        place %= len(data)
        data[place : place + len(patch)] = patch
    if message.HASHED_SINCE:  # as a hostile sender would
        data[-32:] = hashlib.sha256(data[:-32]).digest()
    with contextlib.suppress(ft.ProtocolError):
        assert type(message).from_bytes(data).to_bytes() == data


def test_any_integer_may_be_huge(message):
    data = message.to_bytes()
    for place in range(8, min(len(data) - 8, 200)):
        with contextlib.suppress(ft.ProtocolError):
            edited = data[:place] + (2**60).to_bytes(8, "little") + data[place + 8 :]
            assert type(message).from_bytes(edited).to_bytes() == edited


@pytest.mark.parametrize("kind", [wire.Kind.IDENTITY, wire.Kind.PUBLIC_IDENTITY, wire.Kind.JOB])
def test_damage_at_rest_is_caught(messages, kind):
    data = bytearray(messages[kind].to_bytes())
    data[10 if kind != wire.Kind.PUBLIC_IDENTITY else -1] ^= 1
    with pytest.raises(ft.ProtocolError, match="damaged"):
        type(messages[kind]).from_bytes(data)


def test_words_are_a_messages_own_storage(messages):
    data = bytearray(messages[wire.Kind.UPLOAD].to_bytes())
    before, upload = bytes(data), ft.Upload.from_bytes(data)
    buffers = upload.to_buffers()
    upload.words[-1] = 0
    assert bytes(buffers[-1][-8:]) == upload.to_bytes()[-8:] == bytes(8)
    assert data == before


def test_words_of_another_dtype_are_not_sent(messages):
    upload = messages[wire.Kind.UPLOAD]
    with pytest.raises(ft.ProtocolError, match="int64"):
        replace(upload, words=upload.words.double()).to_bytes()
