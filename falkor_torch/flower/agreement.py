"""Words whose sum can be read only if every client had the same key.

A client adds R·r to its words and sends r too, where r is random and the key fixes the matrix R.
With one key, R times the sum of the r's comes off again. With two, (R - R')·r stays, and that is
uniform but with probability 2^-64. So the sum shows nothing of the odd client's words, nor how many
clients were odd.

The key takes two words a bit. A client puts 0 in the one that its bit names and a random word in
the other, so a 0 in the sum means that all agree.
"""

import hashlib
import secrets
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from falkor_torch import labels, wire

Words: TypeAlias = NDArray[np.int64]  # mod 2^64

KEY_BYTES = 16
_KEY_BITS = 8 * KEY_BYTES
_SPARE_COLUMNS = 64


def sealed_length(length: int) -> int:
    """Return how many words `seal` makes of so many."""
    return 2 * _KEY_BITS + 2 * length + _SPARE_COLUMNS


def random_words(length: int) -> Words:
    """Return words that make any sum uniform."""
    return wire.words_of(secrets.token_bytes(wire.WORD_BYTES * length)).numpy()


def seal(words: Words, key: bytes) -> Words:
    """Return what a client adds to the sum."""
    votes = random_words(2 * _KEY_BITS).reshape(_KEY_BITS, 2)
    votes[np.arange(_KEY_BITS), np.unpackbits(np.frombuffer(key, np.uint8))] = 0
    coins = random_words(len(words) + _SPARE_COLUMNS)
    return np.concatenate([votes.ravel(), words + _pad(key, coins), coins])


def open_sum(total: Words) -> Words | None:
    """Return the sum of the clients' words, or None if their keys differed."""
    length = (len(total) - sealed_length(0)) // 2
    votes, padded, coins = np.split(total, [2 * _KEY_BITS, 2 * _KEY_BITS + length])
    all_zeros, all_ones = (votes.reshape(_KEY_BITS, 2) == 0).T
    if (all_zeros == all_ones).any():
        return None
    words: Words = padded - _pad(np.packbits(all_ones).tobytes(), coins)
    return words


def _pad(key: bytes, coins: Words) -> Words:
    """Multiply by the key's Toeplitz matrix."""
    diagonals = 2 * len(coins) - _SPARE_COLUMNS - 1
    stream = hashlib.shake_256(labels.FLOWER_AGREEMENT + key).digest(wire.WORD_BYTES * diagonals)
    return np.convolve(wire.words_of(stream).numpy(), coins, "valid").astype(np.int64)
