"""Remembers large buffers by short tags, several times as fast as SHA-256 would."""

import secrets

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from falkor_torch.wire import Buffer

_NONCE = bytes(12)


class Sightings:
    """GMAC under a fresh key is a universal hash, as long as no tag is shown. None is.

    Two different buffers of up to 64 MB get the same tag with a probability below 2^-105.
    """

    def __init__(self) -> None:
        self._mac = AESGCM(secrets.token_bytes(32))
        self._tags: dict[int, bytes] = {}

    def agrees(self, place: int, data: Buffer) -> bool:
        """Tell whether `data` is what was first seen in its place. If nothing was, it now is."""
        tag = self._mac.encrypt(_NONCE, b"", data)
        return secrets.compare_digest(self._tags.setdefault(place, tag), tag)
