"""`falkor simulate`: runs a sweep, and writes its table and plots."""

import csv
import json
import math
import runpy
from importlib.util import find_spec
from pathlib import Path

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from falkor_torch.schemes import Protocol
from falkor_torch.simulator import PROTOCOLS
from falkor_torch.simulator.sweep import COLUMNS, OK, WRONG, Row, Sweep

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FORMULA_STARTS = ("=", "+", "-", "@")


@click.command()
@click.argument("sweep_file", metavar="SWEEP.yaml", type=_FILE)
@click.option(
    "--out",
    default="results",
    show_default=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for SWEEP.csv and the plots. Those of an earlier run are replaced.",
)
@click.option("--set", "overrides", multiple=True, metavar="FIELD=VALUE", help="Replace a field.")
@click.option(
    "--plugin",
    "plugins",
    multiple=True,
    type=_FILE,
    help="Run a Python file, and add the protocols in its dict PROTOCOLS.",
)
@click.option("--quick", is_flag=True, help="One repeat, and two values of each field.")
@click.option("--json", "as_json", is_flag=True, help="End with the rows as one line of JSON.")
def simulate(
    sweep_file: Path,
    out: Path,
    overrides: tuple[str, ...],
    plugins: tuple[Path, ...],
    quick: bool,
    as_json: bool,
) -> None:
    """Compare aggregation protocols over a grid of sizes and networks."""
    if not (find_spec("yaml") and find_spec("matplotlib")):
        raise click.ClickException("this needs an extra: pip install 'falkor_torch[simulator]'")
    from falkor_torch.cli.plots import plot_sweep
    from falkor_torch.simulator.sweep_file import read_sweep

    protocols = dict(PROTOCOLS)
    for plugin in plugins:
        added = _protocols_in(plugin)
        if taken := added.keys() & protocols.keys():
            raise click.ClickException(
                f"{plugin}: the name {min(taken)!r} is taken; choose another"
            )
        protocols |= added
    for line in overrides:
        if "=" not in line:
            raise click.BadParameter(f"write FIELD=VALUE, not {line!r}", param_hint="--set")
    sweep = read_sweep(sweep_file, protocols, [line.replace("=", ": ", 1) for line in overrides])
    sweep = sweep.shortened() if quick else sweep
    table = out / f"{sweep_file.stem}.csv"
    if sweep.latency_table and table.resolve() == sweep.latency_table.resolve():
        raise click.ClickException(f"the results would replace the latency table {table}")
    try:
        out.mkdir(parents=True, exist_ok=True)
        rows = _run(sweep, table)
        plots = plot_sweep(sweep, rows, table)
    except OSError as error:
        raise click.ClickException(f"cannot write to {out}: {error.strerror}") from None
    click.echo("\n".join(f"Wrote {path}" for path in [table, *plots]))
    if as_json:  # which has no infinity
        click.echo(json.dumps([{k: v for k, v in row.items() if v != math.inf} for row in rows]))
    outcomes = {row["outcome"] for row in rows}
    if WRONG in outcomes or OK not in outcomes:
        fault = "a run gave a wrong sum" if WRONG in outcomes else "no run gave a sum"
        raise click.ClickException(f"{fault}; see the column 'outcome' of {table}")


def _protocols_in(plugin: Path) -> dict[str, type[Protocol]]:
    found = runpy.run_path(str(plugin)).get("PROTOCOLS")
    if not isinstance(found, dict) or not all(
        isinstance(each, type) and issubclass(each, Protocol) for each in found.values()
    ):
        raise click.ClickException(f"{plugin} must define PROTOCOLS = {{'name': YourProtocol}}")
    for name in found:
        if not (isinstance(name, str) and name.isprintable()):
            raise click.ClickException(f"{plugin}: name the protocol {name!r} with printable text")
    return found


def _run(sweep: Sweep, table: Path) -> list[Row]:
    """Write each row as it comes, so that an interrupted sweep keeps what it has."""
    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    varied = [name for name in sweep.varied if name != "protocol"]
    rows = []
    with (
        table.open("w", newline="", encoding="utf-8", buffering=1) as file,
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar,
    ):
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        runs = len(sweep.points()) * sweep.repeats
        for row in bar.track(sweep.run(), runs, description="Simulating"):
            writer.writerow({column: _as_cell(value) for column, value in row.items()})
            rows.append(row)
            place = ", ".join([row["protocol"], *(f"{name} {row[name]}" for name in varied)])
            result = f"{row['seconds']:.3g} s" if row["outcome"] == OK else row["outcome"]
            console.print(f"[{len(rows)}/{runs}] {place}: {result}")
    return rows


def _as_cell(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
