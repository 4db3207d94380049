"""The party that holds private data."""

import functools
import logging
import secrets
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
import torch

from falkor_torch import ops
from falkor_torch.aggregation.chunked import ChunkedUpload
from falkor_torch.aggregation.cohort import NONCE_BYTES, mask_keys
from falkor_torch.aggregation.enrolment import SECRET_BYTES, Enrolment, shared_secret
from falkor_torch.aggregation.job import Job
from falkor_torch.aggregation.messages import Upload
from falkor_torch.aggregation.round import Round
from falkor_torch.aggregation.spending import Spending
from falkor_torch.crypto import Identity, PublicIdentity, check_vouched, checked_identities
from falkor_torch.encoding import Model
from falkor_torch.encoding.encoder import Encoder, Masks, Starts
from falkor_torch.errors import ArgumentError, EncodingError, check_type, checked_integer

T = TypeVar("T")

_log = logging.getLogger("falkor_torch")


class Client:
    """Masks updates for one job.

    Args:
        job: The job, from a source that this client trusts.
        identity: For a client that must stay enrolled over restarts. By default, a new one.
        trust: Servers' keys that came from their own operators. The job must have one of them, and
            each of its keys in format version 1 must be among them.
        spending: Where to count spent privacy across restarts and jobs. By default, this object
            counts its own rounds against the job's budget.
    """

    def __init__(
        self,
        job: Job,
        identity: Identity | None = None,
        *,
        trust: Iterable[PublicIdentity] | None = None,
        spending: Spending | None = None,
    ) -> None:
        check_type("job", job, Job)
        _check_trust(job, trust)
        self.job = job
        self.identity = Identity.generate() if identity is None else identity
        check_type("identity", self.identity, Identity)
        if spending is not None:
            check_type("spending", spending, Spending)
            spending.check_job(job)
        has_budget = job.privacy is not None and job.privacy.rounds is not None
        self._spending = spending or (Spending(None) if has_budget else None)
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

    def mask(self, round_: Round, update: Model, weight: int = 1) -> Upload:
        """Encode and mask an update, on its GPU if it is on one.

        Every call draws new masks. To retry a failed send, send the same upload again.

        With `privacy`, each round counts against this client's budget. In one with tickets, an
        update that is refused is logged and replaced by zeros, as dropping out would tell on it.

        Args:
            round_: From `job.round(...)`.
            update: Tensors with the job's keys, shapes and dtypes, in any order.
            weight: Its weight in the mean, usually the number of examples. It is masked too. With
                0 the client abstains. With `privacy`, every client counts once, and 0 sends zeros.

        Raises:
            EncodingError: The update does not fit the job, or holds a NaN or too large a value.
            BudgetError: The round would spend more privacy than this client has left.
        """

        def whole(nonce: bytes, encoder: Encoder | None) -> Upload:
            words = ops.zero_words(0, "cpu") if encoder is None else encoder.whole()
            return Upload(round_.id, self.id, nonce, words)

        return self._upload(round_, update, weight, whole)

    def begin(self, round_: Round, update: Model, weight: int = 1) -> ChunkedUpload:
        """Do as `mask` does, but only check the update now, and mask each chunk on demand.

        The update must stay as it is until the last chunk has been sent.
        """
        return self._upload(
            round_, update, weight, functools.partial(ChunkedUpload, round_, self.id)
        )

    def _upload(
        self, round_: Round, update: Model, weight: int, make: Callable[[bytes, Encoder | None], T]
    ) -> T:
        """`make` takes a nonce and what to send under it, and raises if that does not fit."""
        check_type("round_", round_, Round)
        round_.id.check_job(self.job.digest, "the round")
        starts = round_.checked_starts()
        nonce = secrets.token_bytes(NONCE_BYTES)
        masks = mask_keys(self._secrets, round_.id, np.frombuffer(nonce, np.uint8))
        try:
            upload = make(nonce, self._encoder(update, weight, starts, masks))
        except EncodingError as error:
            if self.job.privacy is None or not round_.id.tickets:
                raise
            _log.error("falkor_torch: sending zeros to round %d: %s", round_.number, error)
            upload = make(nonce, self._encoder_of_nothing(masks))
        self._spend(round_)
        return upload

    def _spend(self, round_: Round) -> None:
        if self._spending is not None:
            self._spending.add(round_)

    def _encoder(self, update: Model, weight: int, starts: Starts, masks: Masks) -> Encoder | None:
        job, factor = self.job, 1.0
        if job.privacy is None:
            weight = checked_integer("weight", weight, 0, 2**63, EncodingError)
        if weight == 0:
            return self._encoder_of_nothing(masks)
        tensors = job.layout.arrange(update)
        if job.privacy is None:
            job.output.check_update(tensors, starts)
        else:  # clipping gives a bound of its own
            weight, factor = 1, job.privacy.clipping_factor(tensors, starts)
        scaling = job.encoding.scaling(weight, job.max_clients, factor)
        return Encoder(job.codec, tensors, masks, scaling, starts)

    def _encoder_of_nothing(self, masks: Masks) -> Encoder | None:
        job = self.job
        if job.privacy is None:  # masked zeros would count towards min_clients, and hide nobody
            return None
        return Encoder(job.codec, (), masks, job.encoding.scaling(1, job.max_clients))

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
