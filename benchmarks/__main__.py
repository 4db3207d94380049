"""Runs the benchmarks and prints a table."""

import importlib
import json
import pkgutil

import click
import torch
from rich import box
from rich.console import Console
from rich.table import Table

import benchmarks.suites
from benchmarks.measure import Row
from falkor_torch import ops

SUITES = [suite.name for suite in pkgutil.iter_modules(benchmarks.suites.__path__)]


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(SUITES))
@click.option(
    "--quick", is_flag=True, help="Fewer repeats, and fewer clients at the largest scale."
)
@click.option("--json", "as_json", is_flag=True, help="End with the rows as one line of JSON.")
def main(suites: tuple[str, ...], quick: bool, as_json: bool) -> None:
    """Measure falkor_torch beside its baselines. A higher ratio is always better."""
    if "cuda" in suites and not torch.cuda.is_available():
        raise click.ClickException("the cuda suite needs a GPU, and torch sees none")
    progress = Console(stderr=True, highlight=False)
    title = f"torch {torch.__version__}, back end {ops.aes_backends()[0]}"
    rows: list[Row] = []
    for suite in suites or [s for s in SUITES if s != "cuda" or torch.cuda.is_available()]:
        torch.set_num_threads(1)
        for row in importlib.import_module(f"benchmarks.suites.{suite}").run(quick):
            progress.print(f"{_ratio(row):>8}  {row.name}", markup=False, soft_wrap=True)
            rows.append(row)

    table = Table("Work", "Ours", "Baseline", "Ratio", "Target", "", title=title, box=box.MARKDOWN)
    for row in rows:
        target = "" if row.target is None else f"{row.target:.3g}"
        verdict = (
            "" if row.target is None else "met" if (row.ratio or 0) >= row.target else "MISSED"
        )
        table.add_row(row.name, row.ours, row.baseline, _ratio(row), target, verdict)
    Console(width=None if progress.is_terminal else 200).print(table)
    if as_json:
        print(json.dumps([row._asdict() for row in rows]))


def _ratio(row: Row) -> str:
    return "" if row.ratio is None else f"{row.ratio:.2f}"


if __name__ == "__main__":
    main()
