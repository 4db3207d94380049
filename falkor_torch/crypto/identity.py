"""A party's private keys."""

import os
import secrets
from collections.abc import Callable
from functools import cached_property
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes, hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from typing_extensions import override

from falkor_torch import labels, wire
from falkor_torch.crypto.public import SUITE, PublicIdentity, fingerprint, statement_of_keys
from falkor_torch.errors import ArgumentError, ProtocolError

_SEED_BYTES = 32


class Identity(wire.Message):
    """Signing and sealing keys, all derived from one secret seed. Make one with `generate()`.

    Attributes:
        early_answers: In an identity that an older release saved, the rounds that it had answered
            with no store: a request's digest by the job's digest and the round's number.
    """

    KIND = wire.Kind.IDENTITY
    HASHED_SINCE = 1

    def __init__(self, seed: bytes) -> None:
        if not isinstance(seed, bytes) or len(seed) != _SEED_BYTES:
            raise ArgumentError(
                "make an identity with Identity.generate() or Identity.from_bytes()"
            )
        self._seed = seed
        self.signer = Ed25519PrivateKey.from_private_bytes(self.derive(labels.ED25519, 32))
        self.signing_key = self.signer.public_key().public_bytes_raw()
        self.id = fingerprint(self.signing_key)
        self.early_answers: dict[bytes, bytes] = {}
        self._only_process: int | None = None

    @classmethod
    def generate(cls) -> Self:
        """Draw a new identity from the operating system."""
        identity = cls(secrets.token_bytes(_SEED_BYTES))
        identity._only_process = os.getpid()
        return identity

    @cached_property
    def public(self) -> PublicIdentity:
        """The half that others may see."""
        mlkem, x25519 = (key.public_key().public_bytes_raw() for key in self._sealing_keys)
        keys = self.signing_key, mlkem, x25519
        return PublicIdentity(*keys, self.sign(statement_of_keys(*keys)))

    def derive(self, purpose: bytes, size: int) -> bytes:
        """Return a secret that depends on this identity and on `purpose` alone."""
        return HKDF(hashes.SHA256(), size, salt=None, info=purpose).derive(self._seed)

    def sign(self, message: bytes) -> bytes:
        """Return an Ed25519 signature."""
        return self.signer.sign(message)

    def unseal(self, sealed: bytes, context: bytes) -> bytes:
        """Open what `public.seal` closed."""
        try:
            key = hpke.MLKEM768X25519PrivateKey(*self._sealing_keys)
            return SUITE.decrypt(sealed, key, info=context)
        except (InvalidTag, ValueError):
            raise ProtocolError("a sealed secret is damaged, or is for another party") from None

    @property
    def lasting(self) -> bool:
        """Whether it was saved, loaded, copied or forked, so that others may hold it too."""
        return self._only_process != os.getpid()

    @override
    def write(self, writer: wire.Writer) -> None:
        self._only_process = None
        writer.raw(self._seed)
        writer.integer(len(self.early_answers))
        for round_, request in self.early_answers.items():
            writer.blob(round_)
            writer.blob(request)

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        identity = cls(reader.raw(_SEED_BYTES))
        identity.early_answers = {reader.blob(): reader.blob() for _ in range(reader.integer())}
        return identity

    @cached_property
    def _sealing_keys(self) -> tuple[MLKEM768PrivateKey, X25519PrivateKey]:
        return (
            MLKEM768PrivateKey.from_seed_bytes(self.derive(labels.ML_KEM, 64)),
            X25519PrivateKey.from_private_bytes(self.derive(labels.X25519, 32)),
        )

    def __reduce__(self) -> tuple[Callable[[bytes], Self], tuple[bytes]]:
        return self.from_bytes, (self.to_bytes(),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.signing_key == other.signing_key

    def __hash__(self) -> int:
        return hash(self.signing_key)

    def __repr__(self) -> str:
        return f"Identity({self.id.hex()})"
