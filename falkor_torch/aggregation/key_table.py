"""Finds the secrets of a whole cohort at once, with no Python for each client."""

import numpy as np
from numpy.typing import NDArray

from falkor_torch.aggregation.cohort import ID_DTYPE
from falkor_torch.aggregation.enrolment import SECRET_BYTES
from falkor_torch.errors import ProtocolError

_SECRET_DTYPE = np.dtype(f"S{SECRET_BYTES}")
_ROW_DTYPE = np.dtype([("client", ID_DTYPE), ("secret", _SECRET_DTYPE)])
ROW_BYTES = _ROW_DTYPE.itemsize


class KeyTable:
    """Clients' secrets in the order of their ids, at 64 bytes a client."""

    def __init__(self) -> None:
        self.ids = np.empty(0, ID_DTYPE)
        self._secrets = np.empty(0, _SECRET_DTYPE)

    def extend(self, newcomers: bytes) -> None:
        """Take in ids, each followed by its secret."""
        rows = np.frombuffer(newcomers, _ROW_DTYPE)
        rows = rows[np.argsort(rows["client"])]
        places = np.searchsorted(self.ids, rows["client"])
        self.ids, self._secrets = (
            np.insert(self.ids, places, rows["client"]),
            np.insert(self._secrets, places, rows["secret"]),
        )

    def secrets_of(self, ids: NDArray[np.bytes_]) -> NDArray[np.uint8]:
        """Return a row for each id."""
        places = np.searchsorted(self.ids, ids)
        known = places < len(self.ids)
        known[known] = self.ids[places[known]] == ids[known]
        if not known.all():
            strangers = ids[~known]
            raise ProtocolError(
                f"client {strangers[:1].tobytes().hex()} is not enrolled with this server "
                f"({len(strangers):,} of the cohort's {len(ids):,} are not); "
                "enrol it with every server, then ask again"
            )
        return self._secrets[places].view(np.uint8).reshape(-1, SECRET_BYTES)
