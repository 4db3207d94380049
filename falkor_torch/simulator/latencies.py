"""Reads a table of measured latencies."""

import csv
import math
import os
from collections.abc import Iterator
from pathlib import Path

from falkor_torch.errors import ArgumentError

DEFAULT_COLUMN = "rtt_ms"
_SUMMARIES = {"total", "totals", "grand total", "sum", "average", "mean"}


def read_latencies(path: str | os.PathLike[str], column: str = DEFAULT_COLUMN) -> list[float]:
    """Return one-way seconds, for `Network`, from a CSV column of round trips in milliseconds.

    Cells may be parted by commas, semicolons or tabs. Lines above the header are skipped.
    """
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            lines = file.readlines()
        header, delimiter, names = _find_header(lines, column)
        rows = _rows_below(header, lines, delimiter)
        latencies = [_round_trip(row, names, column, line) / 2000 for line, row in rows]
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ArgumentError(f"{path} is not in UTF-8; save it as 'CSV UTF-8'") from None
    except (ArgumentError, csv.Error) as error:
        raise ArgumentError(f"{path}: {error}") from None
    if not latencies:
        raise ArgumentError(f"{path} has no measurement under its header")
    return latencies


def _find_header(lines: list[str], column: str) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = [_plain(cell) for cell in cells]
            if names.count(_plain(column)) > 1:
                raise ArgumentError(f"line {number} has the column {column!r} twice")
            if _plain(column) in names:
                return number, delimiter, names
    raise ArgumentError(f"no header has the column {column!r}; name the one with round trips in ms")


def _rows_below(header: int, lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, with the number of its first line."""
    reader = csv.reader(lines[header:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header + 1
    try:
        for row in reader:
            if any(delimiter in cell.partition("\n")[2] for cell in row):
                raise ArgumentError(
                    f"line {line} has a quoted cell that runs on into what look like further rows; "
                    "close its quote, or put the cell on one line"
                )
            if "".join(row).strip():
                yield line, row
            line = header + reader.line_num + 1
    except csv.Error as error:
        raise ArgumentError(
            f"line {line} is not valid CSV ({error}); end a quoted cell with a quote, and double "
            "any quote inside it"
        ) from None


def _round_trip(row: list[str], names: list[str], column: str, line: int) -> float:
    if len(row) < len(names) or "".join(row[len(names) :]).strip():
        raise ArgumentError(f"line {line} has {len(row)} cells, and the header has {len(names)}")
    if _SUMMARIES.intersection(map(_plain, row)):
        raise ArgumentError(f"line {line} looks like a summary of the others; remove it")
    cell = row[names.index(_plain(column))]
    try:
        milliseconds = float(cell)
    except ValueError:
        milliseconds = math.nan
    if not 0 <= milliseconds < math.inf:
        raise ArgumentError(
            f"line {line}: {column} is {cell[:40]!r}; write bare milliseconds, such as 12.5"
        )
    return milliseconds


def _plain(name: str) -> str:
    return name.strip().casefold()
