"""X.509 for TLS between parties that know each other's keys, with no authority and no clock.

An identity certifies a fresh TLS key, which is all that the TLS library ever sees. A peer trusts
the identity's public key as its only root.
"""

from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from falkor_torch.crypto.identity import Identity
from falkor_torch.crypto.public import PublicIdentity


def new_tls_key(identity: Identity) -> bytes:
    """Return a new private key and its certificate, as PEM."""
    key = Ed25519PrivateKey.generate()
    certificate = _certify(key.public_key(), identity.id, identity.signer, is_root=False)
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return private + certificate.public_bytes(Encoding.PEM)


def trust_anchor(peer: PublicIdentity) -> bytes:
    """Return a root for a peer's key, as DER. Nobody checks a root's own signature."""
    key = Ed25519PublicKey.from_public_bytes(peer.signing_key)
    anchor = _certify(key, peer.id, Ed25519PrivateKey.generate(), is_root=True)
    return anchor.public_bytes(Encoding.DER)


def _certify(
    key: Ed25519PublicKey, party: bytes, signer: Ed25519PrivateKey, *, is_root: bool
) -> x509.Certificate:
    issuer = x509.Name.from_rfc4514_string(f"CN=falkor identity {party.hex()}")
    return (
        x509.CertificateBuilder()
        .issuer_name(issuer)
        .subject_name(issuer if is_root else x509.Name.from_rfc4514_string("CN=falkor service"))
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime(1970, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
        .add_extension(x509.BasicConstraints(ca=is_root, path_length=None), critical=True)
        .sign(signer, None)
    )
