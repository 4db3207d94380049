"""The log of the services and their callers."""

import logging

log = logging.getLogger("falkor_torch")
