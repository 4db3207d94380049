"""Commands that need an extra say so."""

from collections.abc import Iterator
from contextlib import contextmanager

import click


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f"this needs {error.name}, which comes with the {extra!r} extra: "
            f"run pip install '.[{extra}]' in falkor_torch's folder"
        ) from None
