"""Typed wrappers of the native ops."""

from falkor_torch.ops.cipher import KeyBytes, LegacyMode, aes_ctr, legacy_cipher
from falkor_torch.ops.generators import (
    is_ours,
    restore_generator,
    secure_generator,
    seeded_generator,
)
from falkor_torch.ops.masks import derive_keys, mask_sum, negated_mask_sum, zero_words
from falkor_torch.ops.payload import TRAILER_WORDS, Opened, fold, mask_update, open_mean
from falkor_torch.ops.registry import Device, aes_backends, checked_device, first_freed

__all__ = [
    "TRAILER_WORDS",
    "Device",
    "KeyBytes",
    "LegacyMode",
    "Opened",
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
    "zero_words",
]
