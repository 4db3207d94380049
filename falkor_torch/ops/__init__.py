"""Typed wrappers of the native ops."""

from falkor_torch.ops.masks import derive_keys, mask_sum, negated_mask_sum, zero_words
from falkor_torch.ops.payload import TRAILER_WORDS, Opened, fold, mask_update, open_mean
from falkor_torch.ops.registry import Device, aes_backends, checked_device

__all__ = [
    "TRAILER_WORDS",
    "Device",
    "Opened",
    "aes_backends",
    "checked_device",
    "derive_keys",
    "fold",
    "mask_sum",
    "mask_update",
    "negated_mask_sum",
    "open_mean",
    "zero_words",
]
