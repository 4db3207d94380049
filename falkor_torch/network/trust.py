"""Who is at the other end: TLS proves the service, and a signature on each request the caller."""

import functools
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from falkor_torch import crypto, labels
from falkor_torch.crypto import Identity, PublicIdentity, certificates
from falkor_torch.errors import ProtocolError

_SCHEME = "Falkor"


def serving_context(identity: Identity) -> ssl.SSLContext:
    """Return TLS settings that prove `identity`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0  # no caller resumes
    pem = certificates.new_tls_key(identity)
    with _piped(pem) as certificate, _piped(pem) as key:  # each can be read only once
        context.load_cert_chain(certificate, key)
    return context


@contextmanager
def _piped(data: bytes) -> Iterator[str]:
    """Give up to a page of data a path, as ssl reads keys only by path, with nothing on a disk."""
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            pipe.write(data)
        yield f"/proc/self/fd/{reading}"


@functools.lru_cache(maxsize=256)
def calling_context(peer: PublicIdentity) -> ssl.SSLContext:
    """Return TLS settings that accept `peer` and nobody else."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # the key is pinned, wherever it is
    context.load_verify_locations(cadata=certificates.trust_anchor(peer))
    return context


def authorize(caller: Identity, realm: bytes, service: bytes, method: str, path: str) -> str:
    """Return an Authorization header. Only `service` sees it, and it is good nowhere else."""
    signature = caller.sign(_statement(realm, service, method, path))
    return f"{_SCHEME} {realm.hex()} {caller.signing_key.hex()} {signature.hex()}"


def authenticate(header: str, realm: bytes, service: bytes, method: str, path: str) -> bytes:
    """Return the id of whoever made an Authorization header for this request."""
    scheme, *fields = header.split(" ")
    try:
        their_realm, key, signature = map(bytes.fromhex, fields)
        signed = scheme == _SCHEME and crypto.verify(
            key, signature, _statement(their_realm, service, method, path)
        )
    except ValueError:
        signed = False
    if not signed:
        raise ProtocolError("the request is not signed for this service; use falkor_torch's client")
    if their_realm != realm:
        raise ProtocolError(
            f"the request is for job {their_realm.hex()[:16]}, but this service runs job "
            f"{realm.hex()[:16]}; give every party the same job file"
        )
    return crypto.fingerprint(key)


def _statement(realm: bytes, service: bytes, method: str, path: str) -> bytes:
    fields = f"{realm.hex()} {service.hex()} {method} {path}"
    return labels.REQUEST + fields.encode(errors="replace")
