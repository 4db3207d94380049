"""A job's `privacy` and `release` as one field of its wire form."""

import dataclasses
import json

from falkor_torch.aggregation.privacy import Privacy
from falkor_torch.errors import ArgumentError
from falkor_torch.mpc import RELEASES, Release

_MEAN = "mean"


def to_text(privacy: Privacy | None, release: Release | None) -> str:
    """Name each by its class, with its fields. JSON keeps floats exactly."""
    given = [option for option in (privacy, release) if option is not None]
    options = {type(option).__name__: dataclasses.asdict(option) for option in given}
    return json.dumps(options) if options else _MEAN


def from_text(text: str) -> tuple[Privacy | None, Release | None]:
    """Read what `to_text` returned, and no other spelling of it."""
    try:
        options = {} if text == _MEAN else dict(json.loads(text))
        privacy = Privacy(**options.pop("Privacy")) if "Privacy" in options else None
        release = next((RELEASES[name](**fields) for name, fields in options.items()), None)
        if to_text(privacy, release) == text:
            return privacy, release
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise ArgumentError(f"it releases {text[:80]!r}, which this falkor_torch does not know")
