"""The public party that adds up uploads."""

import threading
from collections.abc import Iterable

from torch import Tensor

from falkor_torch import ops
from falkor_torch.aggregation.cohort import Cohort, check_are_new
from falkor_torch.aggregation.messages import MaskedSum, Upload
from falkor_torch.aggregation.round import Round
from falkor_torch.encoding import Section
from falkor_torch.errors import ProtocolError, check_type


class Funnel:
    """Sums one round's uploads in one vector of memory. It holds no secret.

    Whatever it refuses leaves the sum as it was. Threads may share it.
    """

    def __init__(self, round_: Round, *, device: ops.Device = "cpu") -> None:
        check_type("round_", round_, Round)
        self.round = round_
        self._sum = ops.zero_words(round_.job.words, ops.checked_device(device))
        self._nonces: dict[bytes, bytes] = {}
        self._checksums: dict[bytes, ops.Checksums] = {}  # tell a retry from other words
        self._total: MaskedSum | None = None
        self._lock = threading.Lock()

    def add(self, upload: Upload) -> None:
        """Add an upload. The same one again changes nothing, and nor does one that abstains.

        Raises:
            ProtocolError: It is of another round, its client has sent another, or the funnel is
                full or closed.
        """
        check_type("upload", upload, Upload)
        upload.round.check_round(self.round.id, "the upload")
        if upload.abstains:
            return
        words = upload.checked_words(len(self._sum)).to(self._sum.device)
        with self._lock:
            self._check_open()
            if upload.client in self._nonces:
                self._check_is_retry(upload, ops.fold(words))
                return
            self._check_room(1)
            self._checksums[upload.client] = ops.fold(words, self._sum)
            self._nonces[upload.client] = upload.nonce

    def add_chunks(
        self, client: bytes, nonce: bytes, chunks: Iterable[tuple[Section, Tensor]]
    ) -> None:
        """Add the upload of a client in this process, as it is made.

        If the chunks break off after the first, the sum will fail its check.
        """
        with self._lock:
            self._check_open()
            self._check_room(1)
            check_are_new([client], self._nonces)
            for section, words in chunks:
                ops.fold(words.to(self._sum.device), section.of(self._sum))
            self._nonces[client] = nonce

    def merge(self, child: MaskedSum) -> None:
        """Add another funnel's sum.

        Raises:
            ProtocolError: It is of another round, it shares a client with this funnel, or the
                funnel is full or closed.
        """
        check_type("child", child, MaskedSum)
        child.cohort.round.check_round(self.round.id, "the masked sum")
        words = child.checked_words(len(self._sum)).to(self._sum.device)
        members = child.cohort.by_client()
        with self._lock:
            self._check_open()
            check_are_new(members, self._nonces)
            self._check_room(len(members))
            ops.fold(words, self._sum)
            self._nonces.update(members)

    def close(self) -> MaskedSum:
        """End the round, and return the sum with its cohort. Closing again returns the same."""
        with self._lock:
            if self._total is None:
                cohort = Cohort.of(self.round.id, self._nonces)
                self._total = MaskedSum(cohort, self._sum, self.round.starts)
            return self._total

    @property
    def clients(self) -> int:
        """How many clients are in the sum so far."""
        return len(self._nonces)

    def _check_open(self) -> None:
        if self._total is not None:
            raise ProtocolError(f"round {self.round.number} is closed; take part in the next one")

    def _check_room(self, newcomers: int) -> None:
        if self.clients + newcomers > (most := self.round.job.max_clients):
            raise ProtocolError(
                f"the round is full: the job's max_clients is {most:,}; take part in the next one"
            )

    def _check_is_retry(self, upload: Upload, checksums: ops.Checksums) -> None:
        # Of a client that came through a child, only the nonce is known.
        same_words = self._checksums.get(upload.client, checksums) == checksums
        if not same_words or self._nonces[upload.client] != upload.nonce:
            raise ProtocolError(
                f"client {upload.client.hex()} has already sent a different upload for round "
                f"{self.round.number}; to retry, send the same upload again"
            )

    def __repr__(self) -> str:
        return f"Funnel({self.round.id}, {self.clients:,} clients)"
