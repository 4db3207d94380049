"""Two ways to hide a vector, each of which can be undone on a sum."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor
from typing_extensions import override

from falkor_torch import lattice, ops
from falkor_torch.errors import ProtocolError
from falkor_torch.ops.seeds import expand
from falkor_torch.schemes.bodies import add_words, check_size, pack_words
from falkor_torch.schemes.member import Member
from falkor_torch.schemes.setting import Setting
from falkor_torch.wire import WORD_BYTES, Buffer


@dataclass(frozen=True)
class Seeds:
    """The 32-byte seeds of the masks on a vector, by their signs. Each serves one round."""

    added: list[bytes] = field(default_factory=list, repr=False)
    subtracted: list[bytes] = field(default_factory=list, repr=False)


class Masks(ABC):
    """A masked vector is a word for each value."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.body_bytes = setting.length * WORD_BYTES

    @property
    @abstractmethod
    def sum_bound(self) -> int:
        """The largest magnitude of a sum."""

    @abstractmethod
    def hide(self, me: Member, values: Tensor, seeds: Seeds) -> Buffer:
        """Return a masked vector."""

    @abstractmethod
    def zeros(self) -> Tensor:
        """Return the sum of no masked vectors."""

    @abstractmethod
    def add(self, total: Tensor, body: Buffer) -> None:
        """Add a masked vector, or refuse it and leave the total as it was."""

    @abstractmethod
    def reveal(self, me: Member, total: Tensor, seeds: Seeds) -> Tensor:
        """Take the masks that did not cancel off a total."""


class AesMasks(Masks):
    """Each seed is the key of an AES-256-CTR stream, and sums wrap mod 2^64."""

    @property
    @override
    def sum_bound(self) -> int:
        return 2**63 - 1

    @override
    def hide(self, me: Member, values: Tensor, seeds: Seeds) -> Buffer:
        return pack_words(self._mask(seeds).add_(values))

    @override
    def zeros(self) -> Tensor:
        return ops.zero_words(self.setting.length, "cpu")

    @override
    def add(self, total: Tensor, body: Buffer) -> None:
        add_words(total, body)

    @override
    def reveal(self, me: Member, total: Tensor, seeds: Seeds) -> Tensor:
        return total.sub_(self._mask(seeds))

    def _mask(self, seeds: Seeds) -> Tensor:
        length = self.setting.length
        return expand(seeds.added, length).sub_(expand(seeds.subtracted, length))


class LweMasks(Masks):
    """y = a·s + e + Δ·x, by ring-LWE. A sum is unmasked in one pass, with the sum of the keys s.

    Keys are uniform, so their sum shows nothing about one of them. Δ is above twice the largest
    sum of errors, so decoding is exact.
    """

    RING = lattice.Ring(4096, (lattice.PRIME,))
    DEVIATION = 4.5

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._scale = 2 * setting.clients * lattice.gaussian_bound(self.DEVIATION) + 1
        self._blocks = self.RING.blocks(setting.length)
        # The ring makes its tables at first use, which is no party's cost.
        self.RING.transform_(self.RING.zeros(1))

    @property
    @override
    def sum_bound(self) -> int:
        return lattice.PRIME // 2 // self._scale - 1

    @override
    def hide(self, me: Member, values: Tensor, seeds: Seeds) -> Buffer:
        return self.hide_by_key(me, values, self.key(seeds))

    @override
    def zeros(self) -> Tensor:
        return self.RING.zeros(self._blocks)

    @override
    def add(self, total: Tensor, body: Buffer) -> None:
        check_size(body, self.body_bytes)
        part = self.zeros()
        residues = part.numpy().reshape(-1).view(np.uint64)[: self.setting.length]
        residues[:] = np.frombuffer(body, np.uint64)
        if residues.max() >= lattice.PRIME:
            raise ProtocolError("a masked vector has a residue that is not below the prime")
        self.RING.add_(total, part)

    @override
    def reveal(self, me: Member, total: Tensor, seeds: Seeds) -> Tensor:
        return self.reveal_by_key(me, total, self.key(seeds))

    def key(self, seeds: Seeds) -> Tensor:
        """Return the signed sum of the keys that some seeds expand to."""
        key = self.RING.zeros(1)
        for seed in seeds.added:
            self.RING.add_(key, self.RING.uniform(seed, 1))
        for seed in seeds.subtracted:
            self.RING.subtract_(key, self.RING.uniform(seed, 1))
        return key.view(-1)

    def hide_by_key(self, me: Member, values: Tensor, key: Tensor) -> Buffer:
        """Return a masked vector. A key must serve no other."""
        masked = self._mask(me, key)
        noisy = lattice.gaussian(me.secret(), masked.numel(), self.DEVIATION)
        noisy[: len(values)].add_(values, alpha=self._scale)
        self.RING.add_scaled_(masked, noisy)
        return pack_words(masked.view(-1)[: len(values)])

    def reveal_by_key(self, me: Member, total: Tensor, key: Tensor) -> Tensor:
        """Take the mask of the summed key off a total, and round the errors away."""
        noisy = self.RING.centre(self.RING.subtract_(total, self._mask(me, key)))
        return (noisy.view(-1)[: self.setting.length] + self._scale // 2) // self._scale

    def _mask(self, me: Member, key: Tensor) -> Tensor:
        public = self.RING.uniform(me.label("public polynomials"), self._blocks)
        return self.RING.multiply(public, key, out=public)
