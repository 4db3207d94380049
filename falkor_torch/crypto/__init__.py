"""Identities, signatures and sealing, all on OpenSSL. Nothing else imports `cryptography`."""

from falkor_torch.crypto.identity import Identity
from falkor_torch.crypto.public import (
    FINGERPRINT_BYTES,
    SIGNATURE_BYTES,
    SIGNING_KEY_BYTES,
    PublicIdentity,
    check_vouched,
    checked_identities,
    fingerprint,
    verify,
)

__all__ = [
    "FINGERPRINT_BYTES",
    "SIGNATURE_BYTES",
    "SIGNING_KEY_BYTES",
    "Identity",
    "PublicIdentity",
    "check_vouched",
    "checked_identities",
    "fingerprint",
    "verify",
]
