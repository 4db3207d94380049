"""How a client gives each server the secret behind its masks."""

from dataclasses import dataclass
from typing import Self

from typing_extensions import override

from falkor_torch import crypto, labels, wire
from falkor_torch.aggregation.round_id import check_same_job
from falkor_torch.crypto import Identity, PublicIdentity
from falkor_torch.errors import ProtocolError

SECRET_BYTES = 48
_MAX_SEALED_BYTES = 4096


def shared_secret(client: Identity, job_digest: bytes, server: PublicIdentity) -> bytes:
    """Derive a client's secret for one server. It never changes, so enrolling again is harmless."""
    return client.derive(labels.SECRET + job_digest + server.id, SECRET_BYTES)


@dataclass(frozen=True, repr=False)
class Enrolment(wire.Message):
    """A client's secret, sealed to one server of one job, and signed. It may travel in the open."""

    KIND = wire.Kind.ENROLMENT

    job_digest: bytes
    server: bytes
    signing_key: bytes
    sealed: bytes
    signature: bytes

    @property
    def client(self) -> bytes:
        """The id of the client. Check it against your roster before you enrol it."""
        return crypto.fingerprint(self.signing_key)

    @classmethod
    def create(cls, client: Identity, job_digest: bytes, server: PublicIdentity) -> Self:
        """Seal and sign the client's secret for `server`."""
        context = _context(job_digest, server.id, client.signing_key)
        sealed = server.seal(shared_secret(client, job_digest, server), context)
        return cls(job_digest, server.id, client.signing_key, sealed, client.sign(context + sealed))

    def open(self, server: Identity, job_digest: bytes) -> bytes:
        """Return the secret, if its client made it for this server and job."""
        check_same_job("the enrolment", self.job_digest, job_digest)
        if self.server != server.id:
            raise ProtocolError(
                f"the enrolment is for server {self.server.hex()}, not {server.id.hex()}; "
                "enrolments() are in the order of the job's servers"
            )
        context = _context(job_digest, server.id, self.signing_key)
        if not crypto.verify(self.signing_key, self.signature, context + self.sealed):
            raise ProtocolError("the enrolment's signature is wrong; have the client send it again")
        secret = server.unseal(self.sealed, context)
        if len(secret) != SECRET_BYTES:
            raise ProtocolError(f"the enrolment's secret is not {SECRET_BYTES} bytes long")
        return secret

    @override
    def write(self, writer: wire.Writer) -> None:
        writer.raw(self.job_digest + self.server + self.signing_key)
        writer.blob(self.sealed)
        writer.raw(self.signature)

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        return cls(
            job_digest=reader.raw(wire.DIGEST_BYTES),
            server=reader.raw(crypto.FINGERPRINT_BYTES),
            signing_key=reader.raw(crypto.SIGNING_KEY_BYTES),
            sealed=reader.raw(reader.integer(_MAX_SEALED_BYTES)),
            signature=reader.raw(crypto.SIGNATURE_BYTES),
        )

    def __repr__(self) -> str:
        return f"Enrolment(client {self.client.hex()}, server {self.server.hex()})"


def _context(job_digest: bytes, server: bytes, signing_key: bytes) -> bytes:
    return labels.ENROLMENT + job_digest + server + signing_key
