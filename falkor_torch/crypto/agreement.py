"""Short-lived X25519 keys, and the keys that two parties agree on."""

import secrets
from typing import Self

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from falkor_torch.errors import ProtocolError

KEY_BYTES = 32  # of a private, a public and an agreed key alike


def derive(secret: bytes, purpose: bytes) -> bytes:
    """Return a key that depends on a secret and on `purpose`, by HKDF-SHA256."""
    return HKDF(hashes.SHA256(), KEY_BYTES, salt=None, info=purpose).derive(secret)


class KeyPair:
    """An X25519 key, whose `private` half can be shared out and put together again."""

    def __init__(self, private: bytes) -> None:
        self.private = private
        self._key = X25519PrivateKey.from_private_bytes(private)
        self.public = self._key.public_key().public_bytes_raw()

    @classmethod
    def generate(cls) -> Self:
        """Draw a new pair from the operating system."""
        return cls(secrets.token_bytes(KEY_BYTES))

    def agree(self, public: bytes, purpose: bytes) -> bytes:
        """Return the key that the holder of `public` also gets."""
        try:
            secret = self._key.exchange(X25519PublicKey.from_public_bytes(public))
        except ValueError:
            raise ProtocolError("a peer's public key is invalid") from None
        return derive(secret, purpose + b"".join(sorted((self.public, public))))
