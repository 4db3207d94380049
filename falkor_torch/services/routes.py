"""What the services' routes share: the fields of a request, and replies that can be resumed."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from aiohttp import web

from falkor_torch.aggregation import Job
from falkor_torch.aggregation.round_id import MAX_NUMBER
from falkor_torch.errors import ProtocolError
from falkor_torch.network.lines import Line
from falkor_torch.network.service import Call
from falkor_torch.services import sizes
from falkor_torch.services.vector_bodies import tail_offset
from falkor_torch.storage.blobs import Blob
from falkor_torch.wire import DIGEST_BYTES, Buffer

_TOKEN_BYTES = 16


def number_in(call: Call, name: str, low: int = 0, high: int = MAX_NUMBER) -> int:
    """Return an integer."""
    with contextlib.suppress(ValueError):
        if low <= (number := int(_field(call, name))) <= high:
            return number
    raise ProtocolError(f"the request's {name} must be an integer from {low:,} to {high:,}")


def bytes_in(call: Call, name: str, size: int = _TOKEN_BYTES) -> bytes:
    """Return a nonce or a token."""
    with contextlib.suppress(ValueError):
        if len(token := bytes.fromhex(_field(call, name))) == size:
            return token
    raise ProtocolError(f"the request's {name} must be {size} bytes in hex")


def digest_in(call: Call, name: str) -> bytes:
    """Return a hash."""
    return bytes_in(call, name, DIGEST_BYTES)


def sum_size_in(call: Call, job: Job) -> int:
    """Return the size of the body of a masked sum."""
    return number_in(call, "size", tail_offset(job.words), sizes.masked_sum(job))


async def send_buffers(call: Call, buffers: Sequence[Buffer]) -> web.StreamResponse:
    """Reply with buffers, taken end to end, from the request's offset on."""
    size = sum(map(len, buffers))
    skipped = offset = _offset_in(call, size)
    rest = []
    for buffer in buffers:
        rest.append(memoryview(buffer)[skipped:])
        skipped = max(skipped - len(buffer), 0)
    return await call.reply(size - offset, rest)


async def send_file(
    call: Call,
    file: Blob,
    line: Line | None,
    *,
    tail: bytes = b"",
    check: Callable[[], object] = lambda: None,
) -> web.StreamResponse:
    """Do the same with a file and then `tail`, for as long as `check` does not raise."""
    size = file.size
    offset = _offset_in(call, size + len(tail))

    def pieces() -> Iterator[Buffer]:
        for piece in file.pieces(offset, size):
            check()
            yield piece
        yield tail[max(offset - size, 0) :]

    return await call.reply(size + len(tail) - offset, pieces(), line)


def is_coordinator(call: Call, job: Job) -> bool:
    """Tell whether the job's coordinator, or its root, is calling."""
    return job.coordinator is not None and call.caller == job.coordinator.id


def _offset_in(call: Call, size: int) -> int:
    return number_in(call, "offset", 0, size) if "offset" in call.request.query else 0


def _field(call: Call, name: str) -> str:
    return call.request.match_info.get(name) or call.request.query.get(name, "")
