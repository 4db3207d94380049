"""What the root remembers of past rounds, for a client whose acknowledgement was lost."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np

from falkor_torch.aggregation.cohort import ID_DTYPE, NONCE_BYTES
from falkor_torch.services.messages import Receipt

_MEMBER = [("client", ID_DTYPE), ("nonce", f"V{NONCE_BYTES}")]
_RECORD = np.dtype([*_MEMBER, ("round", "<i8")])


class Receipts(NamedTuple):
    """Each client's latest counted upload. One that is in doubt has sent no later one.

    Attributes:
        since: The round from which this store has seen every number.
        packed: An id, a nonce and a round for each client, in the order of the ids.
    """

    since: int
    packed: bytes = b""

    def after(self, number: int, members: bytes) -> "Receipts":
        """Take in the ids and nonces of a round."""
        added = np.frombuffer(members, _MEMBER)
        new = np.empty(len(added), _RECORD)
        new["client"], new["nonce"], new["round"] = added["client"], added["nonce"], number
        records = np.concatenate([new, np.frombuffer(self.packed, _RECORD)])
        _, latest = np.unique(records["client"], return_index=True)
        return Receipts(self.since, records[latest].tobytes())

    def of(self, client: bytes, number: int) -> Receipt:
        """Tell whether a past round had a client."""
        records, wanted = np.frombuffer(self.packed, _RECORD), np.frombuffer(client, ID_DTYPE)[0]
        low, high = (bisect(records["client"], wanted) for bisect in (bisect_left, bisect_right))
        if low == high or records[low]["round"] < number:
            return Receipt(known=number >= self.since)
        if records[low]["round"] > number:
            return Receipt(known=False)
        return Receipt(nonce=bytes(records[low]["nonce"]))
