"""The log of the services and their callers."""

import logging

log = logging.getLogger("falkor_torch")


class Complaints:
    """Logs a lasting fault once, and not at every retry.

    Attributes:
        last: The fault, or nothing while all is well.
    """

    def __init__(self, prefix: str = "") -> None:
        self.last = ""
        self._prefix = prefix

    def make(self, error: Exception) -> None:
        """Log a fault, unless it is the last one again."""
        if str(error) != self.last:
            self.last = str(error)
            log.warning("%s%s (trying again)", self._prefix, error)

    def settle(self) -> None:
        """Note that all is well."""
        self.last = ""
