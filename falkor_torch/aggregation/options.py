"""A job's options as one JSON object, so that more can be added.

An option or an argument that a stored job lacks takes its default, which must therefore mean what
jobs did before it existed. One that this release does not know is refused.
"""

import dataclasses
import importlib
import json
from typing import Any, NamedTuple

from falkor_torch.aggregation.output import OutputTerms, Updates
from falkor_torch.aggregation.privacy import Privacy
from falkor_torch.errors import ArgumentError


def releases() -> dict[str, type[OutputTerms]]:
    """Return what `release=` may be, by tag.

    They are plug-ins above the core. A stored job names one, so their package is loaded by name.
    """
    found: dict[str, type[OutputTerms]] = importlib.import_module("falkor_torch.mpc").RELEASES
    return found


class Options(NamedTuple):
    """The names are stored, so none may change."""

    privacy: Privacy | None = None
    release: OutputTerms | None = None
    updates: Updates = "changes"

    def to_text(self) -> str:
        """Write every argument out. JSON keeps floats exactly."""
        tagged: dict[str, object] = {"updates": self.updates}
        if self.privacy is not None:
            tagged["privacy"] = dataclasses.asdict(self.privacy)
        if self.release is not None:
            tag = next(tag for tag, kind in releases().items() if kind is type(self.release))
            tagged["release"] = {tag: vars(self.release)}
        return json.dumps(tagged)

    @classmethod
    def from_text(cls, text: str, version: int) -> "Options":
        """Read the field of a job in this format version."""
        try:
            tagged = _from_version_1(text) if version == 1 else {**json.loads(text)}
            if "privacy" in tagged:
                tagged["privacy"] = Privacy(**tagged["privacy"])
            if "release" in tagged:
                ((tag, arguments),) = {**tagged["release"]}.items()
                tagged["release"] = releases()[tag](**arguments)
            return cls(**tagged)
        except ArgumentError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError):
            raise ArgumentError(
                f"it has options that this falkor_torch does not know, in {text[:200]!r}; "
                "upgrade it"
            ) from None


def _from_version_1(text: str) -> dict[str, Any]:
    by_class = {} if text == "mean" else {**json.loads(text)}
    tagged = {"privacy": by_class.pop("Privacy")} if "Privacy" in by_class else {}
    return tagged | ({"release": by_class} if by_class else {})
