"""Reads a sweep from YAML. This needs PyYAML.

It works on YAML's nodes. They know their lines, keep repeated keys, and leave values as text,
where PyYAML itself would take 1e5 for a word and 010 for eight.
"""

import difflib
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import yaml

from falkor_torch.errors import ArgumentError
from falkor_torch.schemes import Protocol
from falkor_torch.schemes.setting import MAX_CLIENTS, MAX_LENGTH, MAX_ROUNDS
from falkor_torch.simulator.latencies import DEFAULT_COLUMN, read_latencies
from falkor_torch.simulator.sweep import Sweep

MAX_FILE_BYTES = 2**20
MAX_RUNS = 10**6
MAX_VALUES = 2**31  # in the inputs of one run: 16 GB

_Parser: TypeAlias = Callable[[str], Any]

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_sweep(
    path: Path, protocols: Mapping[str, type[Protocol]], overrides: Sequence[str] = ()
) -> Sweep:
    """Read and check a file. Each override is a line of YAML that replaces one of its fields."""
    parsers: dict[str, _Parser] = {"protocol": partial(_one_of, protocols), **_AXES}
    known = [*parsers, "repeats", "exclude", "latency_table", "latency_column"]
    given = _fields(_compose(_read(path), str(path)), known)
    for override in overrides:
        given |= _fields(_compose(override.encode(), "--set"), known)
    for name in ("protocol", "clients", "length"):
        if name not in given:
            raise ArgumentError(f"{path}: the field {name!r} is missing; add a value or a list")

    def axes(nodes: Mapping[str, yaml.Node]) -> dict[str, list[Any]]:
        return {
            name: list(
                dict.fromkeys(_value(name, item, parse) for item in _items(name, nodes[name]))
            )
            for name, parse in parsers.items()
            if name in nodes
        }

    def single(name: str, parse: _Parser, default: object) -> Any:  # noqa: ANN401
        return _value(name, given[name], parse) if name in given else default

    if "latency_column" in given and "latency_table" not in given:
        _refuse(given["latency_column"], "latency_column needs a latency_table")
    column = single("latency_column", str, DEFAULT_COLUMN)
    table = single("latency_table", lambda name: path.parent / os.path.expanduser(name), None)
    rules = _items("exclude", given["exclude"]) if "exclude" in given else []
    sweep = Sweep(
        axes(given),
        protocols,
        repeats=single("repeats", partial(_integer, 1, 1000), 1),
        exclude=[axes(_fields(rule, parsers)) for rule in rules],
        latencies=single("latency_table", lambda _: read_latencies(table, column), (0.0,)),
        latency_table=table,
    )
    _check_size(sweep, path)
    return sweep


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ArgumentError(f"{path} is too long for a sweep, at over {MAX_FILE_BYTES:,} bytes")
    return data


def _compose(data: bytes, source: str) -> yaml.Node:
    try:
        loader = yaml.BaseLoader(data)
        loader.name = source
        root = loader.get_single_node()
    except yaml.reader.ReaderError:
        raise ArgumentError(f"{source} is not plain text in UTF-8; save it as that") from None
    except yaml.YAMLError as error:
        raise ArgumentError(f"{source} is not valid YAML: {error}") from None
    except RecursionError:
        raise ArgumentError(f"{source} is nested too deeply for a sweep") from None
    if root is None:
        raise ArgumentError(f"{source} is empty; a sweep needs protocol, clients and length")
    return root


def _fields(node: yaml.Node, known: Collection[str]) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode) or not node.value:
        _refuse(node, "expected fields with a space after each colon, such as 'clients: 64'")
    found: dict[str, yaml.Node] = {}
    for key, value in node.value:
        name = _value("a field's name", key, partial(_one_of, known))
        if name in found:
            _refuse(key, f"{name} is given twice; put its values in one list")
        found[name] = value
    return found


def _items(name: str, node: yaml.Node) -> list[yaml.Node]:
    items: list[yaml.Node] = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return items or _refuse(node, f"{name} is an empty list; give it a value, or remove it")


def _value(name: str, node: yaml.Node, parse: _Parser) -> Any:  # noqa: ANN401
    if not isinstance(node, yaml.ScalarNode):
        _refuse(node, f"{name}: expected a single value here")
    if not node.value.strip():
        _refuse(node, f"{name} has no value; give it one, or remove it")
    try:
        return parse(node.value.strip())
    except ArgumentError as error:
        _refuse(node, f"{name}: {error}")


def _refuse(node: yaml.Node, message: str) -> NoReturn:
    raise ArgumentError(f"{node.start_mark.name}, line {node.start_mark.line + 1}: {message}")


def _check_size(sweep: Sweep, path: Path) -> None:
    if (runs := math.prod(map(len, sweep.axes.values())) * sweep.repeats) > MAX_RUNS:
        raise ArgumentError(f"{path} asks for {runs:,} runs, and the limit is {MAX_RUNS:,}")
    if not (points := sweep.points()):
        raise ArgumentError(f"{path}: exclude and active_server leave nothing to run")
    if (values := max(point.clients * point.length for point in points)) > MAX_VALUES:
        raise ArgumentError(
            f"{path}: clients times length reaches {values:,}, and the limit is {MAX_VALUES:,}"
        )


def _one_of(known: Collection[str], text: str) -> str:
    if text not in known:
        close = difflib.get_close_matches(text.lower(), known, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
        raise ArgumentError(f"{text[:40]!r} is unknown; {hint}")
    return text


def _number(text: str, need: str, fits: Callable[[float], bool]) -> float:
    if re.match(r"0\d", text):  # as in [1,000], which YAML reads as two numbers
        raise ArgumentError(f"{text[:40]!r} starts with a zero; write 1000 with no comma in it")
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not fits(number):
        raise ArgumentError(f"{text[:40]!r} is not {need}")
    return number


def _integer(low: int, high: int, text: str) -> int:
    need = f"a whole number from {low} to {high}, or a list such as [10, 100]"
    if re.fullmatch(r"\d{1,3}\.\d{3}", text):
        raise ArgumentError(f"{text!r} is ambiguous; write a whole number with no point in it")
    return int(_number(text, need, lambda number: low <= number <= high and number.is_integer()))


def _rate(text: str) -> float:
    whole = 100 if text.endswith("%") else 1
    need = "a share below 1, such as 0.05 or 5%"
    return _number(text.removesuffix("%"), need, lambda number: 0 <= number < whole) / whole


def _limit(text: str) -> float:
    if text.lower() in {"unlimited", ".inf"}:
        return math.inf
    return _number(text, "a bare number above 0, or 'unlimited'", lambda number: number > 0)


def _delay(text: str) -> float:
    return _number(text, "a bare number, 0 or more", lambda number: 0 <= number < math.inf)


_AXES: dict[str, _Parser] = {
    "clients": partial(_integer, 2, MAX_CLIENTS),
    "length": partial(_integer, 1, MAX_LENGTH),
    "active_server": lambda text: _TRUTHS[_one_of(_TRUTHS, text.lower())],
    "corrupt_rate": _rate,
    "dropout_rate": _rate,
    "dropped": _rate,
    "rounds": partial(_integer, 1, MAX_ROUNDS),
    "latency_ms": _delay,
    "client_mbps": _limit,
    "server_mbps": _limit,
    "deadline_ms": _limit,
    "overhead_ms": _delay,
}
