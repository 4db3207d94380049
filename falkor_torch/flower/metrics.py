"""A client's metrics as one more tensor of its update, so that only their mean is revealed.

The job cannot know their names, so those are in the tensor too: the mean of equal names is the
names. It holds integers, which every encoding sends exactly.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import Tensor

Metrics: TypeAlias = Mapping[str, int | float | list[int] | list[float]]
_Lengths: TypeAlias = dict[str, int | None]  # None for a single number

KEY = "falkor.metrics"
MAX_VALUES = 256
MAX_NAME_BYTES = 1024
_ONE = 2**24
_BYTE = 2**16  # so that other names show in the mean, even from a client of little weight
_CHECK_BYTES = 8
_PARTS = [MAX_NAME_BYTES + _CHECK_BYTES, MAX_VALUES, MAX_VALUES]  # names, values, misfits


def template() -> Tensor:
    """Return a tensor of the shape and dtype that `pack` gives."""
    return torch.empty(sum(_PARTS), dtype=torch.int64, device="meta")


def pack(metrics: Metrics, largest_word: int) -> tuple[Tensor, list[str]]:
    """Return the tensor, and the names of the metrics for which it has no room.

    A value that cannot be summed is marked, so that it costs its own mean and not the update.
    """
    lengths: _Lengths = {}
    values: list[float] = []
    for name, value in sorted(metrics.items()):
        more = value if isinstance(value, list) else [value]
        longer = {**lengths, name: len(more) if isinstance(value, list) else None}
        if len(values) + len(more) <= MAX_VALUES and len(_text(longer)) <= MAX_NAME_BYTES:
            lengths = longer
            values += more
    values += [0] * (MAX_VALUES - len(values))
    fits = [abs(value) * _ONE < largest_word for value in values]
    words = _name_words(_text(lengths))
    words += [round(value * _ONE) if ok else 0 for value, ok in zip(values, fits, strict=True)]
    words += [0 if ok else largest_word // 2 for ok in fits]  # shows at any total weight
    return torch.tensor(words, device="cpu"), sorted(metrics.keys() - lengths.keys())


def unpack(mean: Tensor) -> Metrics | None:
    """Return the mean of each metric, or None if the clients' names or lengths differ."""
    names, words, misfits = (part.tolist() for part in mean.split(_PARTS))
    text = bytes(word // _BYTE % 256 for word in names[:MAX_NAME_BYTES])
    if names != _name_words(text):
        return None
    values = iter(
        math.nan if bad else word / _ONE for word, bad in zip(words, misfits, strict=True)
    )
    try:
        found: Metrics = {
            name: next(values) if length is None else [next(values) for _ in range(length)]
            for name, length in json.loads(text).items()
        }
    except (ValueError, TypeError, AttributeError, StopIteration, RecursionError):
        return None  # every client has lied alike
    return found


def _text(lengths: _Lengths) -> bytes:
    return json.dumps(lengths, separators=(",", ":")).encode()


def _name_words(text: bytes) -> list[int]:
    padded = text.ljust(MAX_NAME_BYTES)
    return [byte * _BYTE for byte in padded + hashlib.sha256(padded).digest()[:_CHECK_BYTES]]
