"""A client's metrics as words of its upload, whose sum shows their means or nothing.

The job cannot know their names, so those are among the words. All is sealed under the names' hash,
so a metric that only some clients have cannot be read off the sum.

The words take the whole ring and must not be multiplied by the weight. So the job's first entry is
sent as zeros, and they are added to its masks.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from falkor_torch.encoding import Section
from falkor_torch.encoding.layout import Entry
from falkor_torch.flower import agreement
from falkor_torch.flower.agreement import Words
from falkor_torch.flower.log import logger

Metrics: TypeAlias = Mapping[str, int | float | list[int] | list[float]]
_Lengths: TypeAlias = dict[str, int | None]  # None for a single number

MAX_VALUES = 256
MAX_NAME_BYTES = 1024
_ONE = 2**24
_LARGEST_SUM = 2**62 - 1
_NAME_WORD = np.dtype("<u4")  # leaves room for any number of clients
_NAME_WORDS = MAX_NAME_BYTES // _NAME_WORD.itemsize
_WORDS = agreement.sealed_length(_NAME_WORDS + 2 * MAX_VALUES)  # names, values and misfits

KEY = "falkor.metrics"
ENTRY = Entry(KEY, (_WORDS,), torch.int64)
SECTION = Section(0, _WORDS)


def placeholder() -> dict[str, Tensor]:
    """Return what an update holds in their place."""
    return {KEY: torch.zeros(ENTRY.shape, dtype=ENTRY.dtype, device="cpu")}


def pack(metrics: Metrics, weight: int, max_clients: int) -> Words:
    """Return a client's words.

    A value that cannot be summed becomes two random words. They hide the other clients' sum, and
    tell only that there is no mean.
    """
    lengths, values = _flattened(metrics)
    sums, misfits = np.zeros((2, MAX_VALUES), np.int64)
    largest = _LARGEST_SUM // max_clients // weight
    for place, (name, value) in enumerate(values):
        if abs(value) * _ONE <= largest:
            sums[place] = round(value * _ONE) * weight
        else:
            sums[place], misfits[place] = agreement.random_words(2)
            logger.warning(
                "Falkor: the mean of the metric %r will be NaN, as it is %s here; with a weight of "
                "%d and %d clients, keep it within ±%.6g",
                *(name, value, weight, max_clients, largest / _ONE),
            )
    text = _text(lengths).ljust(MAX_NAME_BYTES)
    words = np.concatenate([np.frombuffer(text, _NAME_WORD), sums, misfits])
    return agreement.seal(words, hashlib.sha256(text).digest()[: agreement.KEY_BYTES])


def unpack(total: Words, clients: int, weight: int) -> Metrics | None:
    """Return the mean of each metric, or None if the clients' names or lengths differ."""
    if (words := agreement.open_sum(total)) is None:
        return None
    names, sums, misfits = np.split(words, [_NAME_WORDS, _NAME_WORDS + MAX_VALUES])
    text = (names // clients).astype(_NAME_WORD).tobytes()
    values = iter(np.where(misfits, math.nan, sums / weight / _ONE).tolist())
    try:
        found: Metrics = {
            name: next(values) if length is None else [next(values) for _ in range(length)]
            for name, length in json.loads(text).items()
        }
    except (ValueError, TypeError, AttributeError, StopIteration, RecursionError):
        return None  # a client has lied
    return found


def _flattened(metrics: Metrics) -> tuple[_Lengths, list[tuple[str, float]]]:
    lengths: _Lengths = {}
    values: list[tuple[str, float]] = []
    for name, value in sorted(metrics.items()):
        more = value if isinstance(value, list) else [value]
        longer = {**lengths, name: len(more) if isinstance(value, list) else None}
        if len(values) + len(more) <= MAX_VALUES and len(_text(longer)) <= MAX_NAME_BYTES:
            lengths = longer
            values += [(name, each) for each in more]
    if left_out := sorted(metrics.keys() - lengths.keys()):
        logger.warning(
            "Falkor: the metrics %s are left out, as there is room for %d values and %d bytes of "
            "names",
            *(left_out, MAX_VALUES, MAX_NAME_BYTES),
        )
    return lengths, values


def _text(lengths: _Lengths) -> bytes:
    return json.dumps(lengths, separators=(",", ":")).encode()
