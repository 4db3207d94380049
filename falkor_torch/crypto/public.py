"""The public half of an identity."""

import hashlib
from dataclasses import dataclass
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from typing_extensions import override

from falkor_torch import wire
from falkor_torch.errors import ArgumentError

FINGERPRINT_BYTES = 16
SIGNING_KEY_BYTES = 32
SIGNATURE_BYTES = 64
_MLKEM_KEY_BYTES = 1184
_X25519_KEY_BYTES = 32

# Uploads are public and can be kept for years, so sealing has to outlast a quantum computer.
SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


def fingerprint(signing_key: bytes) -> bytes:
    """Return the id of whoever holds an Ed25519 key."""
    return hashlib.sha256(b"falkor/v1/fingerprint" + signing_key).digest()[:FINGERPRINT_BYTES]


def verify(signing_key: bytes, signature: bytes, message: bytes) -> bool:
    """Tell whether the holder of an Ed25519 key signed `message`."""
    try:
        Ed25519PublicKey.from_public_bytes(signing_key).verify(signature, message)
    except InvalidSignature:
        return False
    return True


@dataclass(frozen=True, repr=False)
class PublicIdentity(wire.Message):
    """The keys with which others check a party's signatures and seal secrets to it."""

    KIND = wire.Kind.PUBLIC_IDENTITY
    STORED = True

    signing_key: bytes
    mlkem_key: bytes
    x25519_key: bytes

    def __post_init__(self) -> None:
        try:
            Ed25519PublicKey.from_public_bytes(self.signing_key)
            MLKEM768PublicKey.from_public_bytes(self.mlkem_key)
            # Only an exchange shows a point of small order.
            X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(self.x25519_key))
        except ValueError:
            raise ArgumentError("a public key is invalid; ask its owner for it again") from None

    @property
    def id(self) -> bytes:
        """The 16-byte fingerprint of the signing key."""
        return fingerprint(self.signing_key)

    def seal(self, secret: bytes, context: bytes) -> bytes:
        """Encrypt `secret` so that only this party can open it, and only with the same context."""
        key = hpke.MLKEM768X25519PublicKey(
            MLKEM768PublicKey.from_public_bytes(self.mlkem_key),
            X25519PublicKey.from_public_bytes(self.x25519_key),
        )
        return SUITE.encrypt(secret, key, info=context)

    @override
    def write(self, writer: wire.Writer) -> None:
        writer.raw(self.signing_key + self.mlkem_key + self.x25519_key)

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        return cls(*map(reader.raw, (SIGNING_KEY_BYTES, _MLKEM_KEY_BYTES, _X25519_KEY_BYTES)))

    def __repr__(self) -> str:
        return f"PublicIdentity({self.id.hex()})"
