"""The forms of message bodies: vectors, lists of parties, and tables by party."""

import itertools
import struct
from collections.abc import Collection, Mapping

import numpy as np
from torch import Tensor

from falkor_torch.errors import ProtocolError
from falkor_torch.parties import PartyId
from falkor_torch.wire import WORD_BYTES, Buffer, bytes_of, words_of

ID_BYTES = 4


def pack_words(words: Tensor) -> memoryview:
    """Return the bytes of an int64 tensor, with no copy: it must not change afterwards."""
    return bytes_of(words)


def unpack_words(body: Buffer, count: int) -> Tensor:
    """Return exactly `count` words, as a tensor of their own."""
    check_size(body, count * WORD_BYTES)
    return words_of(body, copy=True)


def add_words(total: Tensor, body: Buffer) -> None:
    """Add a body's words to a vector, mod 2^64, with no copy."""
    words = total.numpy()
    check_size(body, words.nbytes)
    words += np.frombuffer(body, np.int64)  # `words_of` would copy a body that is read-only


def pack_ids(parties: Collection[PartyId]) -> bytes:
    """Write a set of parties."""
    return struct.pack(f"<{len(parties)}I", *sorted(parties))


def unpack_ids(body: Buffer, limit: int) -> tuple[PartyId, ...]:
    """Read a set of parties whose ids are below `limit`."""
    if len(body) % ID_BYTES:
        raise ProtocolError("a list of parties is truncated")
    parties = struct.unpack(f"<{len(body) // ID_BYTES}I", body)
    if not all(map(int.__lt__, parties, (*parties[1:], limit))):
        raise ProtocolError("a list of parties is out of order, or names a stranger")
    return parties


def table_bytes(rows: int, row_bytes: int) -> int:
    """Return the size of a table with so many rows of one size."""
    return ID_BYTES + rows * (2 * ID_BYTES + row_bytes)


def pack_table(rows: Mapping[PartyId, Buffer]) -> bytes:
    """Write a body for each of some parties: their number, ids and sizes, then the bodies."""
    parties = sorted(rows)
    bodies = [rows[party] for party in parties]
    head = struct.pack(f"<{1 + 2 * len(rows)}I", len(rows), *parties, *map(len, bodies))
    return b"".join([head, *bodies])


def unpack_table(body: Buffer, limit: int) -> dict[PartyId, memoryview]:
    """Read a table whose ids are below `limit`. The rows are views of `body`."""
    view = memoryview(body)
    count = int.from_bytes(view[:ID_BYTES], "little")
    middle, start = ID_BYTES * (1 + count), table_bytes(count, 0)
    if start > len(view):
        raise ProtocolError("a table is truncated")
    sizes = struct.unpack_from(f"<{count}I", view, middle)
    edges = list(itertools.accumulate(sizes, initial=start))
    if edges[-1] != len(view):
        raise ProtocolError("a table's rows do not add up to its size")
    parties = unpack_ids(view[ID_BYTES:middle], limit)
    return {party: view[a:b] for party, a, b in zip(parties, edges, edges[1:], strict=False)}


def check_size(body: Buffer, size: int) -> None:
    """Refuse a body of any other size."""
    if len(body) != size:
        raise ProtocolError(f"a message has {len(body):,} bytes where {size:,} are due")
