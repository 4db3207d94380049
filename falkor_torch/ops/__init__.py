"""Typed wrappers of the native ops."""

from falkor_torch.ops.cipher import KeyBytes, LegacyMode, aes_ctr, legacy_cipher
from falkor_torch.ops.generators import (
    is_ours,
    restore_generator,
    secure_generator,
    seeded_generator,
)
from falkor_torch.ops.masks import derive_keys, mask_sum, negated_mask_sum, zero_words
from falkor_torch.ops.payload import Checksums, Scaling, fold, mask_update, open_mean, signed
from falkor_torch.ops.registry import Device, aes_backends, checked_device, first_freed

__all__ = [
    "Checksums",
    "Device",
    "KeyBytes",
    "LegacyMode",
    "Scaling",
    "aes_backends",
    "aes_ctr",
    "checked_device",
    "derive_keys",
    "first_freed",
    "fold",
    "is_ours",
    "legacy_cipher",
    "mask_sum",
    "mask_update",
    "negated_mask_sum",
    "open_mean",
    "restore_generator",
    "secure_generator",
    "seeded_generator",
    "signed",
    "zero_words",
]
