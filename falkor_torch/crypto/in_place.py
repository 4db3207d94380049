"""AES-256-GCM on large buffers, with no copy. A sealed buffer ends in its nonce and its tag."""

import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

_NONCE_BYTES, _TAG_BYTES = 12, 16
SEAL_BYTES = _NONCE_BYTES + _TAG_BYTES


def seal(key: bytes, buffer: memoryview) -> None:
    """Encrypt all but the last `SEAL_BYTES`, which are overwritten."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    encryptor = Cipher(algorithms.AES256(key), modes.GCM(nonce)).encryptor()
    encryptor.update_into(buffer[:-SEAL_BYTES], buffer)
    encryptor.finalize()
    buffer[-SEAL_BYTES:] = nonce + encryptor.tag


def unseal(key: bytes, buffer: memoryview) -> bool:
    """Undo `seal`, and tell whether the buffer was intact and sealed with this key."""
    nonce, tag = bytes(buffer[-SEAL_BYTES:-_TAG_BYTES]), bytes(buffer[-_TAG_BYTES:])
    decryptor = Cipher(algorithms.AES256(key), modes.GCM(nonce, tag)).decryptor()
    decryptor.update_into(buffer[:-SEAL_BYTES], buffer)
    try:
        decryptor.finalize()
    except InvalidTag:
        return False
    return True
