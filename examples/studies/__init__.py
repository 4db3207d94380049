"""What the examples of the Falkor paper's two studies have in common."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import click
from matplotlib.figure import Figure
from rich.console import Console

F = TypeVar("F", bound=Callable[..., None])

DROPOUTS = 0.1
console = Console(stderr=True, highlight=False)


def output_options(plot: str) -> Callable[[F], F]:
    """Add --plot, --quick and --json to a command."""
    picture = click.Path(dir_okay=False, path_type=Path)
    with_plot = click.option("--plot", default=f"build/{plot}", show_default=True, type=picture)
    with_quick = click.option("--quick", is_flag=True, help="A small size, for tests.")
    with_json = click.option("--json", "as_json", is_flag=True, help="End with a line of JSON.")
    return lambda command: with_plot(with_quick(with_json(command)))


def plot_rounds(
    path: Path,
    title: str,
    measure: str,
    curves: Mapping[str, Sequence[float]],
    *,
    log: bool = False,
) -> None:
    """Draw each curve against the round."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for label, values in curves.items():
        axes.plot(range(1, len(values) + 1), values, marker=".", label=label)
    axes.set(title=title, xlabel="Round", ylabel=measure, yscale="log" if log else "linear")
    axes.locator_params("x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot write the plot {path}: {error}") from None
    console.print(f"Wrote {path}", markup=False)
