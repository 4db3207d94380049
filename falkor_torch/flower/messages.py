"""What the strategy and the mod tell each other, in two records beside the app's own."""

import dataclasses
from enum import StrEnum
from typing import TypeVar

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID

from falkor_torch import wire
from falkor_torch.aggregation import Job, Share, Upload
from falkor_torch.errors import ProtocolError

T = TypeVar("T")
Vector = TypeVar("Vector", Upload, Share)

VERSION = 2
RECORD = "falkor"
_WORDS = "falkor.words"
_PIECE_WORDS = 2**19  # Flower copies each array several times, and a small one stays in the cache


class Step(StrEnum):
    """What a node is asked for."""

    INTRODUCTION = "introduction"
    TICKET = "ticket"
    UPLOAD = "upload"
    SHARE = "share"


def content(**fields: int | str | bytes | list[bytes] | list[str]) -> RecordDict:
    """Return the content of a message with these fields."""
    return RecordDict({RECORD: ConfigRecord({"version": VERSION, **fields})})


def content_with(vector: Upload | Share, **fields: bytes | list[bytes]) -> RecordDict:
    """The same, with a vector. Its words go in arrays, which Flower sends in parallel."""
    words = vector.words.cpu()
    records = content(vector=dataclasses.replace(vector, words=words[:0]).to_bytes(), **fields)
    records[_WORDS] = ArrayRecord(
        {
            str(index): Array("int64", (len(piece),), _WORDS, bytes(wire.bytes_of(piece)))
            for index, piece in enumerate(words.split(_PIECE_WORDS))
        }
    )
    return records


def is_falkor(message: Message) -> bool:
    """Tell whether a message has fields."""
    return message.has_content() and RECORD in message.content.config_records


def sender(reply: Message) -> str:
    """Name the node that replied. For one that is lost, the SuperLink replies in its own name."""
    node = reply.metadata.src_node_id
    return "a node" if node == SUPERLINK_NODE_ID else f"node {node}"


def reason(reply: Message) -> str:
    """Return what a reply that is an error says."""
    return reply.error.reason or f"Flower's error {reply.error.code}"


def field(message: Message, name: str, kind: type[T]) -> T:
    """Return a field. A message that is an error raises it."""
    if message.has_error():
        raise ProtocolError(reason(message))
    if not is_falkor(message):
        raise ProtocolError("its reply is not masked; use ClientApp(mods=[falkor_mod])")
    record = message.content.config_records[RECORD]
    if record.get("version") != VERSION:
        raise ProtocolError("the other side has another version of falkor_torch; install the same")
    if not isinstance(value := record.get(name), kind):
        raise ProtocolError(f"the message is malformed: its {name!r} is no {kind.__name__}")
    return value


def job(message: Message) -> Job:
    """Return the job of a request."""
    found = Job.from_bytes(field(message, "job", bytes))
    if found.version == 1:
        raise ProtocolError("the job is in an old format; upgrade the ServerApp's falkor_torch")
    return found


def vector(message: Message, kind: type[Vector], room: torch.Tensor | None = None) -> Vector:
    """Return the vector of `content_with`, with its words in `room` if they are just that many."""
    head = kind.from_bytes(field(message, "vector", bytes))
    sent = message.content.array_records.get(_WORDS, ArrayRecord()).values()
    try:  # not by `wire.words_of`, which would copy each piece before it is copied here
        pieces = [np.frombuffer(piece.data, np.int64) for piece in sent]
        out = room.numpy() if room is not None and len(room) == sum(map(len, pieces)) else None
        words = np.concatenate(pieces, out=out)
    except ValueError:
        raise ProtocolError(f"the {kind.KIND}'s words are missing or cut short") from None
    return dataclasses.replace(head, words=torch.from_numpy(words))
