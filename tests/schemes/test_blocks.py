"""Bodies, channels and masks."""

import contextlib

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st

from falkor_torch.crypto import Identity
from falkor_torch.crypto.agreement import KeyPair
from falkor_torch.errors import ProtocolError
from falkor_torch.lattice import PRIME
from falkor_torch.parties import run_together
from falkor_torch.schemes import Member, Setting, field, session_of
from falkor_torch.schemes.bodies import pack_ids, pack_table, unpack_ids, unpack_table, unpack_words
from falkor_torch.schemes.masks import AesMasks, LweMasks, Seeds
from falkor_torch.schemes.relay import introduce, meet

SETTING = Setting(3, 5000)


@pytest.fixture(scope="module")
def members():
    identities = [Identity.generate() for _ in range(4)]
    directory = [identity.public for identity in identities]
    session = session_of(b"run", directory)
    return [Member(i, SETTING, each, directory, session) for i, each in enumerate(identities)]


@pytest.fixture(scope="module")
def channels(members):
    return run_together({me.id: introduce(me) if me.id == 3 else meet(me) for me in members})


@given(st.dictionaries(st.integers(0, 99), st.binary(max_size=9)))
def test_tables_and_lists_come_back(rows):
    assert unpack_table(pack_table(rows), 100) == rows
    assert unpack_ids(pack_ids(rows), 100) == tuple(sorted(rows))


@given(st.lists(st.sampled_from([b"\0", b"\1\0\0\0", b"\2\0\0\0", bytes(4), b"\xff" * 4])))
def test_a_decoder_takes_only_what_its_encoder_writes(pieces):
    body = b"".join(pieces)
    for unpack, pack in [(unpack_table, pack_table), (unpack_ids, pack_ids)]:
        with contextlib.suppress(ProtocolError):
            parties = unpack(body, 2)
            assert pack(parties) == body
            assert len(set(parties) & {0, 1}) == len(parties)


def test_a_pair_has_secrets_of_its_own(channels):
    assert channels[0].secret(1, b"a") == channels[1].secret(0, b"a")
    others = [channels[0].secret(1, b"b"), channels[0].secret(2, b"a"), channels[0].keys[1]]
    assert channels[0].secret(1, b"a") not in others
    assert channels[0].keys[1].hex() not in repr(channels[0])


def test_a_parcel_opens_only_in_its_place(members, channels):
    parcel = channels[0].seal(members[0], "step", {1: b"secret"})[1]
    assert channels[1].open(members[1], "step", {0: parcel}) == {0: b"secret"}
    for me, step, parcels in [
        (members[1], "other step", {0: parcel}),
        (members[1].in_round(0, None), "step", {0: parcel}),
        (members[2], "step", {0: parcel}),
        (members[0], "step", {1: parcel}),
        (members[1], "step", {0: parcel[:5]}),
        (members[1], "step", {7: parcel}),
    ]:
        with pytest.raises(ProtocolError):
            channels[me.id].open(me, step, parcels)


def test_a_key_of_small_order_is_refused():
    with pytest.raises(ProtocolError, match="invalid"):
        KeyPair.generate().agree(bytes(32), b"")


def test_aes_masks_are_openssl_streams(members, rng):
    def stream(key):
        encryptor = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        return np.frombuffer(encryptor.update(bytes(8 * 5000)), np.int64)

    a, b, c = (rng.bytes(32) for _ in range(3))
    body = AesMasks(SETTING).hide(members[0], torch.arange(5000), Seeds([a, b], [c]))
    assert bytes(body) == (np.arange(5000) + stream(a) + stream(b) - stream(c)).tobytes()


def test_an_lwe_mask_has_its_error_and_no_repeated_block(members):
    masks, zeros = LweMasks(SETTING), torch.zeros(5000, dtype=torch.int64)
    key = field.uniform(1, 4096)[0]
    first, second = (unpack_words(masks.hide_by_key(members[0], zeros, key), 5000) for _ in "12")
    assert (first - second).double().std() == pytest.approx(4.5 * 2**0.5, rel=0.1)
    assert (first[:900] - first[4096:4996]).abs().median() > PRIME // 8


def test_a_refused_lwe_vector_leaves_the_total_alone():
    masks = LweMasks(SETTING)
    total = masks.zeros()
    with pytest.raises(ProtocolError, match="below the prime"):
        masks.add(total, np.array([1] * 4999 + [PRIME]).tobytes())
    assert not total.any()
