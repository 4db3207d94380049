"""AES-256-GCM on large buffers, in place. A sealed buffer ends in its nonce and its tag."""

import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

_NONCE_BYTES, _TAG_BYTES = 12, 16
_PIECE_BYTES = 2**16
SEAL_BYTES = _NONCE_BYTES + _TAG_BYTES


def seal(key: bytes, buffer: memoryview) -> None:
    """Encrypt all but the last `SEAL_BYTES`, which are overwritten."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    encryptor = Cipher(algorithms.AES256(key), modes.GCM(nonce)).encryptor()
    _overwrite(buffer[:-SEAL_BYTES], encryptor)
    encryptor.finalize()
    buffer[-SEAL_BYTES:] = nonce + encryptor.tag


def unseal(key: bytes, buffer: memoryview) -> bool:
    """Undo `seal`, and tell whether the buffer was intact and sealed with this key."""
    nonce, tag = bytes(buffer[-SEAL_BYTES:-_TAG_BYTES]), bytes(buffer[-_TAG_BYTES:])
    decryptor = Cipher(algorithms.AES256(key), modes.GCM(nonce, tag)).decryptor()
    _overwrite(buffer[:-SEAL_BYTES], decryptor)
    try:
        decryptor.finalize()
    except InvalidTag:
        return False
    return True


def _overwrite(data: memoryview, cipher: CipherContext) -> None:
    """In pieces, as `cryptography` refuses an output that overlaps its input."""
    for start in range(0, len(data), _PIECE_BYTES):
        piece = data[start : start + _PIECE_BYTES]
        piece[:] = cipher.update(piece)
