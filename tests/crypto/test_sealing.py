import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from falkor_torch.crypto import sealing
from falkor_torch.errors import ProtocolError


def seal_into(key, message, context):
    out = bytearray(len(message) + sealing.SEAL_BYTES)
    sealing.seal_into(key, message, context, memoryview(out))
    return bytes(out)


def unseal_into(key, sealed, context):
    out = bytearray(max(0, len(sealed) - sealing.SEAL_BYTES))
    sealing.unseal_into(key, memoryview(sealed), context, memoryview(out))
    return bytes(out)


@pytest.mark.parametrize("size", [0, 37])
@pytest.mark.parametrize("seal", [sealing.seal, seal_into])
def test_there_is_one_layout(rng, seal, size):
    key, message = rng.bytes(32), rng.bytes(size)
    sealed = seal(key, message, b"here")
    assert sealed[12:] == AESGCM(key).encrypt(sealed[:12], message, b"here")
    assert sealing.unseal(key, sealed, b"here") == unseal_into(key, sealed, b"here") == message
    assert seal(key, message, b"here")[:12] != sealed[:12]


@pytest.mark.parametrize("unseal", [sealing.unseal, unseal_into])
def test_any_change_is_found(rng, unseal):
    key = rng.bytes(32)
    sealed = sealing.seal(key, rng.bytes(37), b"here")
    wrong = [(rng.bytes(32), sealed, b"here"), (key, sealed, b"there")]
    for index, byte in enumerate(sealed):
        wrong.append((key, sealed[:index] + bytes([byte ^ 1]) + sealed[index + 1 :], b"here"))
        wrong.append((key, sealed[:index], b"here"))
    for arguments in wrong:
        with pytest.raises(ProtocolError, match="forged, damaged or out of place"):
            unseal(*arguments)
