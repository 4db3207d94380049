"""Identities, signatures and sealing, all on OpenSSL. Nothing else imports `cryptography`."""

from falkor_torch.crypto.identity import Identity
from falkor_torch.crypto.public import (
    FINGERPRINT_BYTES,
    SIGNATURE_BYTES,
    SIGNING_KEY_BYTES,
    PublicIdentity,
    fingerprint,
    verify,
)

__all__ = [
    "FINGERPRINT_BYTES",
    "SIGNATURE_BYTES",
    "SIGNING_KEY_BYTES",
    "Identity",
    "PublicIdentity",
    "fingerprint",
    "verify",
]
