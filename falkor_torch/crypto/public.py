"""The public half of an identity."""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from typing_extensions import override

from falkor_torch import labels, wire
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
    return hashlib.sha256(labels.FINGERPRINT + signing_key).digest()[:FINGERPRINT_BYTES]


def verify(signing_key: bytes, signature: bytes, message: bytes) -> bool:
    """Tell whether the holder of an Ed25519 key signed `message`."""
    try:
        Ed25519PublicKey.from_public_bytes(signing_key).verify(signature, message)
    except InvalidSignature:
        return False
    return True


def statement_of_keys(signing_key: bytes, mlkem_key: bytes, x25519_key: bytes) -> bytes:
    """Return what a party signs to say that these sealing keys are its own."""
    return labels.PUBLIC_IDENTITY + signing_key + mlkem_key + x25519_key


@dataclass(frozen=True, repr=False)
class PublicIdentity(wire.Message):
    """The keys with which others check a party's signatures and seal secrets to it.

    Two are equal if all three keys are.

    Attributes:
        signature: The party's own, over its keys. It ties the sealing keys to the id, which hashes
            only the signing key. A key in format version 1 has none.
    """

    KIND = wire.Kind.PUBLIC_IDENTITY
    VERSION = 2
    HASHED_SINCE = 1

    signing_key: bytes
    mlkem_key: bytes
    x25519_key: bytes
    signature: bytes | None = field(compare=False)

    def __post_init__(self) -> None:
        try:
            Ed25519PublicKey.from_public_bytes(self.signing_key)
            MLKEM768PublicKey.from_public_bytes(self.mlkem_key)
            # Only an exchange shows a point of small order.
            X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(self.x25519_key))
        except ValueError:
            raise ArgumentError("a public key is invalid; ask its owner for it again") from None
        if self.signature is not None and not verify(
            self.signing_key, self.signature, statement_of_keys(*self._keys)
        ):
            raise ArgumentError(
                "a public key's signature does not cover its sealing keys, so someone may have "
                "swapped them; ask its owner for it again"
            )

    @property
    def id(self) -> bytes:
        """The 16-byte fingerprint of the signing key."""
        return fingerprint(self.signing_key)

    @property
    def signed(self) -> bool:
        """Whether the id vouches for the sealing keys."""
        return self.signature is not None

    @property
    def label(self) -> str:
        """What a person may compare: the id, or without a signature a hash of all three keys."""
        if self.signed:
            return self.id.hex()
        return f"unsigned-{hashlib.sha256(statement_of_keys(*self._keys)).hexdigest()}"

    @property
    @override
    def version(self) -> int:
        return self.VERSION if self.signed else 1

    def seal(self, secret: bytes, context: bytes) -> bytes:
        """Encrypt `secret` so that only this party can open it, and only with the same context."""
        key = hpke.MLKEM768X25519PublicKey(
            MLKEM768PublicKey.from_public_bytes(self.mlkem_key),
            X25519PublicKey.from_public_bytes(self.x25519_key),
        )
        return SUITE.encrypt(secret, key, info=context)

    @override
    def write(self, writer: wire.Writer) -> None:
        writer.raw(b"".join(self._keys) + (self.signature or b""))

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        sizes = SIGNING_KEY_BYTES, _MLKEM_KEY_BYTES, _X25519_KEY_BYTES
        signing, mlkem, x25519 = map(reader.raw, sizes)
        return cls(
            signing, mlkem, x25519, reader.raw(SIGNATURE_BYTES) if reader.version > 1 else None
        )

    @property
    def _keys(self) -> tuple[bytes, bytes, bytes]:
        return self.signing_key, self.mlkem_key, self.x25519_key

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"signature": None, **state})  # a pickle of version 1 has none

    def __repr__(self) -> str:
        return f"PublicIdentity({self.label})"


def checked_identities(name: str, parties: Iterable[PublicIdentity]) -> tuple[PublicIdentity, ...]:
    """Return an argument that must list public identities."""
    listed = tuple(parties) if isinstance(parties, Iterable) else None
    if listed is None or not all(isinstance(party, PublicIdentity) for party in listed):
        raise ArgumentError(f"{name} must be a list of public identities, such as identity.public")
    return listed


def check_vouched(parties: Iterable[PublicIdentity], trust: Collection[PublicIdentity]) -> None:
    """Refuse to seal to a key with no signature, unless it is in `trust`, compared whole."""
    for party in parties:
        if not party.signed and party not in trust:
            raise ArgumentError(
                f"the key {party.label} has format version 1, in which anyone can swap the sealing "
                "keys under a true id; get its .pub file from its own operator, and list it in "
                "trust=. If you have, this is not that key: do not take part."
            )
