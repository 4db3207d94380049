"""AES-256-GCM under a shared key. A sealed message is a random nonce, ciphertext and tag."""

import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from falkor_torch.errors import ProtocolError
from falkor_torch.wire import Buffer

_NONCE_BYTES, _TAG_BYTES = 12, 16
SEAL_BYTES = _NONCE_BYTES + _TAG_BYTES  # what sealing adds
_REFUSAL = "a sealed message is forged, damaged or out of place"


def seal(key: bytes, message: Buffer, context: bytes) -> bytes:
    """Encrypt a message so that it opens only with the same key and context."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, message, context)


def unseal(key: bytes, sealed: Buffer, context: bytes) -> bytes:
    """Return the message, or raise `ProtocolError`."""
    try:
        return AESGCM(key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], context)
    except (InvalidTag, ValueError):
        raise ProtocolError(_REFUSAL) from None


def seal_into(key: bytes, message: Buffer, context: bytes, out: memoryview) -> None:
    """Seal with no copy. `out` is `SEAL_BYTES` longer than the message, and lies apart from it."""
    out[:_NONCE_BYTES] = nonce = secrets.token_bytes(_NONCE_BYTES)
    AESGCM(key).encrypt_into(nonce, message, context, out[_NONCE_BYTES:])


def unseal_into(key: bytes, sealed: memoryview, context: bytes, out: memoryview) -> None:
    """Unseal with no copy. After a `ProtocolError`, what `out` holds must not be used."""
    try:
        AESGCM(key).decrypt_into(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], context, out)
    except (InvalidTag, ValueError):
        raise ProtocolError(_REFUSAL) from None
