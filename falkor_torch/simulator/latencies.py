"""Reads a table of measured latencies."""

import csv
import math
import os
from pathlib import Path

from falkor_torch.errors import ArgumentError

DEFAULT_COLUMN = "rtt_ms"
# A spreadsheet's row of totals is valid CSV, and would pass for one very slow client.
_TOTAL_LABELS = {"total", "totals", "grand total", "sum", "average", "mean"}


def read_latencies(path: str | os.PathLike[str], column: str = DEFAULT_COLUMN) -> list[float]:
    """Return one-way seconds, for `Network`, from a CSV column of round trips in milliseconds.

    The file is in UTF-8, with commas between its cells. Its first line names the columns, and each
    other line is one measurement, or blank.
    """
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
        return [milliseconds / 2000 for milliseconds in _round_trips(lines, column)]
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ArgumentError(f"{path} is not in UTF-8; save it as 'CSV UTF-8'") from None
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None


def _round_trips(lines: list[str], column: str) -> list[float]:
    header, *rows = (_cells(line, number) for number, line in enumerate(lines, 1))
    names = [name.casefold() for name in header]
    if column.casefold() not in names:
        raise ArgumentError(
            f"line 1 is {lines[0][:60]!r}, and has no column {column!r}; put the header first, "
            "with commas between its names, or name the column that has round trips in ms"
        )
    if names.count(column.casefold()) > 1:
        raise ArgumentError(f"line 1 has the column {column!r} twice; rename one")
    place, round_trips = names.index(column.casefold()), []
    for number, row in enumerate(rows, 2):
        if any(row):
            _check_is_a_measurement(row, len(header), number)
            round_trips.append(_milliseconds(row[place], column, number))
    if not round_trips:
        raise ArgumentError("there is no measurement under the header; add a line for each")
    return round_trips


def _cells(line: str, number: int) -> list[str]:
    """Each line is parsed alone, so that a stray quote cannot swallow the lines after it."""
    try:
        (cells,) = csv.reader([line], skipinitialspace=True, strict=True)
    except csv.Error as error:
        raise ArgumentError(
            f"line {number} is not valid CSV ({error}); put commas between cells, end a quoted "
            "cell on the same line, and double any quote inside it"
        ) from None
    return [cell.strip() for cell in cells]


def _check_is_a_measurement(row: list[str], columns: int, number: int) -> None:
    if len(row) != columns:
        raise ArgumentError(
            f"line {number} has {len(row)} cells, and the header has {columns}; give it a cell for "
            "each column, write decimals with a point, and quote any text that has a comma"
        )
    if _TOTAL_LABELS.intersection(map(str.casefold, row)):
        raise ArgumentError(f"line {number} looks like a summary of the others; remove it")


def _milliseconds(cell: str, column: str, number: int) -> float:
    try:
        milliseconds = float(cell)
    except ValueError:
        milliseconds = math.nan
    if not 0 <= milliseconds < math.inf:
        raise ArgumentError(
            f"line {number}: {column} is {cell[:40]!r}; write bare milliseconds, such as 12.5"
        )
    return milliseconds
