"""BFV for sums, under a key that is the sum of every party's, with a switch to another key.

This follows Mouchet, Troncoso-Pastoriza, Bossuat and Hubaux's multiparty scheme. A plaintext is a
vector modulo `PRIME`, which divides Q, so scaling it is exact. A ciphertext is one batch: the
bodies c0 of its blocks, then their masks c1, where c0 - s c1 is the scaled plaintext plus noise.
"""

import secrets
from dataclasses import dataclass, field
from typing import Self

from torch import Tensor

from falkor_torch.lattice import samplers
from falkor_torch.lattice.parameters import DEVIATION, ERROR_BOUND, secure_ring
from falkor_torch.lattice.primes import PRIME
from falkor_torch.lattice.ring import Ring
from falkor_torch.ops.seeds import SEED_BYTES

_STATISTICAL_BITS = 40
_LEAST_SMUDGING_BITS = 96
_WORD_BITS = 64


@dataclass(frozen=True)
class PublicKey:
    """a and a s + e, in values."""

    a: Tensor = field(repr=False)
    b: Tensor = field(repr=False)


@dataclass(frozen=True)
class Bfv:
    """Public parameters, and the algebra on them.

    Attributes:
        smudging_bits: A share of a key switch has uniform noise within ±2^smudging_bits.
    """

    ring: Ring
    smudging_bits: int

    @classmethod
    def choose(cls, parties: int, length: int, sums: int) -> Self:
        """Return parameters under which so many sums of a length never decrypt wrongly."""

        def noise(degree: int) -> int:
            return parties * ERROR_BOUND * (2 * degree * parties + 1)

        def smudging_bits(degree: int) -> int:
            exposed = sums * (length + degree)
            return max(
                _LEAST_SMUDGING_BITS, (noise(degree) * exposed).bit_length() + _STATISTICAL_BITS
            )

        # A share's other noise is below its smudging, and all must stay below half a step.
        ring = secure_ring(lambda degree: 4 * parties << smudging_bits(degree), (PRIME,))
        return cls(ring, smudging_bits(ring.degree))

    def key_body(self, a: Tensor, secret: Tensor, seed: bytes) -> Tensor:
        """Return the coefficients of a s + e. Those of all parties add up to the joint key's."""
        return self.ring.add_error_(self.ring.multiply(a, secret), seed, DEVIATION)

    def encrypt(self, key: PublicKey, plaintext: Tensor) -> Tensor:
        """Encrypt a vector of signed integers."""
        ciphertext = self._fresh_zero(key, self.ring.blocks(len(plaintext)))
        body, _ = ciphertext.chunk(2)
        self.ring.add_error_(body, _fresh_seed(), DEVIATION)
        self.ring.add_scaled_(body, plaintext, self.ring.modulus // PRIME)
        return ciphertext

    def switch_share(self, secret: Tensor, masks: Tensor, target: PublicKey) -> Tensor:
        """Return one party's share of a switch, and use up the ciphertext's `masks`.

        The ciphertext with zeros for its masks, less all the shares, is under the target key.
        """
        share = self._fresh_zero(target, len(masks), self.ring.transform_(masks), secret)
        body, _ = share.chunk(2)
        for top in range(self.smudging_bits + 1, 0, -_WORD_BITS):
            bits = min(top, _WORD_BITS)
            digits = samplers.words(_fresh_seed(), len(body) * self.ring.degree)
            digits >>= _WORD_BITS - bits
            self.ring.add_scaled_(body, digits, 2 ** (top - bits))
        return share

    def decrypt(self, secret: Tensor, ciphertext: Tensor) -> Tensor:
        """Return the plaintext's residues, and use up the ciphertext."""
        body, masks = ciphertext.chunk(2)
        self.ring.multiply(self.ring.transform_(masks), secret, out=masks)
        return self.ring.to_last_prime(self.ring.subtract_(body, masks))

    def _fresh_zero(self, key: PublicKey, blocks: int, *more_factors: Tensor) -> Tensor:
        """Return (u b + more, u a + e), whose body still lacks its noise."""
        u = self.ring.ternary(_fresh_seed(), blocks)
        ciphertext = self.ring.empty(2 * blocks)
        body, masks = ciphertext.chunk(2)
        self.ring.multiply(u, key.b, *more_factors, out=body)
        self.ring.add_error_(self.ring.multiply(u, key.a, out=masks), _fresh_seed(), DEVIATION)
        return ciphertext


def _fresh_seed() -> bytes:
    return secrets.token_bytes(SEED_BYTES)
