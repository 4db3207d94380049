"""The file in which a server's operator lists the clients that it may enrol."""

import os
import re
from pathlib import Path

from falkor_torch.crypto import FINGERPRINT_BYTES
from falkor_torch.errors import ArgumentError

_DIGITS = 2 * FINGERPRINT_BYTES
_ID = re.compile(f"[0-9a-fA-F]{{{_DIGITS}}}")


def parse_id(text: str) -> bytes:
    """Read a party's id as `falkor keygen` prints it."""
    if not _ID.fullmatch(text):
        # The text is not shown: it may be a secret that was pasted by mistake.
        raise ArgumentError(
            f"an id is {_DIGITS} hex digits, as falkor keygen prints it, but this is "
            f"{'not hex' if len(text) == _DIGITS else f'{len(text)} characters long'}"
        )
    return bytes.fromhex(text)


def read_roster(path: str | os.PathLike[str]) -> frozenset[bytes]:
    """Read one client id from each line. Blank lines, and all after a `#`, are skipped."""
    try:
        text = Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise ArgumentError(f"cannot read the roster {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ArgumentError(f"the roster {path} is not UTF-8 text; save it as UTF-8") from None
    clients = set()
    for number, line in enumerate(text.split("\n"), start=1):
        if field := line.partition("#")[0].strip():
            try:
                clients.add(parse_id(field))
            except ArgumentError as error:
                raise ArgumentError(
                    f"{path}, line {number}: {error}. Give each client's id a line of its own, "
                    "and put any remark after a #."
                ) from None
    return frozenset(clients)
