"""The party that holds private data."""

import secrets
from collections.abc import Iterable

import numpy as np
import torch

from falkor_torch.aggregation.cohort import NONCE_BYTES, mask_keys
from falkor_torch.aggregation.enrolment import SECRET_BYTES, Enrolment, shared_secret
from falkor_torch.aggregation.job import Job, Round
from falkor_torch.aggregation.vectors import Upload
from falkor_torch.crypto import Identity, PublicIdentity, check_vouched, checked_identities
from falkor_torch.encoding import StateDict
from falkor_torch.errors import ArgumentError, EncodingError, check_type, checked_integer


class Client:
    """Masks updates for one job. It keeps no state between rounds.

    Args:
        job: The job, from a source that this client trusts.
        identity: For a client that must stay enrolled over restarts. By default, a new one.
        trust: Servers' keys that came from their own operators. The job must have one of them, and
            each of its keys in format version 1 must be among them.
    """

    def __init__(
        self,
        job: Job,
        identity: Identity | None = None,
        *,
        trust: Iterable[PublicIdentity] | None = None,
    ) -> None:
        check_type("job", job, Job)
        _check_trust(job, trust)
        self.job = job
        self.identity = Identity.generate() if identity is None else identity
        check_type("identity", self.identity, Identity)
        joined = b"".join(shared_secret(self.identity, job.digest, s) for s in job.servers)
        self._secrets = torch.frombuffer(bytearray(joined), dtype=torch.uint8).view(
            -1, SECRET_BYTES
        )

    @property
    def id(self) -> bytes:
        """The 16 bytes by which funnels and servers know this client."""
        return self.identity.id

    def enrolments(self) -> list[Enrolment]:
        """Return a message for each of the job's servers, in order."""
        return [Enrolment.create(self.identity, self.job.digest, s) for s in self.job.servers]

    def mask(self, round_: Round, update: StateDict, weight: int = 1) -> Upload:
        """Encode and mask an update, on its GPU if it is on one.

        Every call draws new masks. To retry a failed send, send the same upload again.

        Args:
            round_: From `job.round(...)`.
            update: Tensors with the job's keys, shapes and dtypes, in any order.
            weight: Its weight in the mean, usually the number of examples. It is masked too.
                With 0 the client abstains. With `privacy`, every client counts once.

        Raises:
            EncodingError: The update does not fit the job, or holds a NaN or too large a value.
        """
        check_type("round_", round_, Round)
        job = self.job
        round_.id.check_job(job.digest, "the round")
        nonce = secrets.token_bytes(NONCE_BYTES)
        takes_part = checked_integer("weight", weight, 0, 2**63, EncodingError) > 0
        if not takes_part and job.privacy is None:  # or it would count towards min_clients
            return Upload(
                round_.id, self.id, nonce, torch.empty(0, dtype=torch.int64, device="cpu")
            )
        masks = mask_keys(self._secrets, round_.id, np.frombuffer(nonce, np.uint8))
        factor = 1.0
        if job.privacy is not None:
            weight, factor = 1, takes_part * job.privacy.clipping_factor(job.layout.arrange(update))
        words = job.encoding.mask(
            job.layout, update, masks, weight=weight, max_clients=job.max_clients, factor=factor
        )
        if job.release is not None and job.privacy is None:  # clipping gives a bound of its own
            job.release.check_update(job.inputs, update)
        return Upload(round_.id, self.id, nonce, words)

    def __repr__(self) -> str:
        return f"Client({self.id.hex()})"


def _check_trust(job: Job, trust: Iterable[PublicIdentity] | None) -> None:
    trusted = set(() if trust is None else checked_identities("trust", trust))
    check_vouched(job.servers, trusted)
    if trust is not None and trusted.isdisjoint(job.servers):
        raise ArgumentError(
            "none of the job's servers is in trust=, so its maker could be all of them; "
            "ask for a job that has a server whose operator you trust"
        )
