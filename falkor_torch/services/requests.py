"""What a request says in its path and its query, and who sent it."""

import contextlib

from falkor_torch.aggregation import Job
from falkor_torch.aggregation.round_id import MAX_NUMBER
from falkor_torch.errors import ProtocolError
from falkor_torch.network.service import Call

_TOKEN_BYTES = 16


def number_in(call: Call, name: str, low: int = 0) -> int:
    """Return an integer."""
    with contextlib.suppress(ValueError):
        if low <= (number := int(_field(call, name))) <= MAX_NUMBER:
            return number
    raise ProtocolError(f"the request's {name} must be an integer from {low} to 2^63 - 1")


def bytes_in(call: Call, name: str) -> bytes:
    """Return a nonce or a token."""
    with contextlib.suppress(ValueError):
        if len(token := bytes.fromhex(_field(call, name))) == _TOKEN_BYTES:
            return token
    raise ProtocolError(f"the request's {name} must be {_TOKEN_BYTES} bytes in hex")


def is_coordinator(call: Call, job: Job) -> bool:
    """Tell whether the job's coordinator, or its root, is calling."""
    return job.coordinator is not None and call.caller == job.coordinator.id


def _field(call: Call, name: str) -> str:
    return call.request.match_info.get(name) or call.request.query.get(name, "")
