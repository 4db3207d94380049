"""Measures the paper's figures, and draws them."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

import click
import torch

from benchmarks.paper.contenders import Device
from benchmarks.paper.figures import Cell, Figures, measure


@click.command()
@click.argument("folder", required=False, type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), help="By default, a GPU if there is one."
)
@click.option("--quick", is_flag=True, help="A coarser grid, and smaller fractions of it.")
@click.option("--json", "as_json", is_flag=True, help="End with the figures as one line of JSON.")
@click.option("--saved", type=click.File("rb"), help="Draw the --json output of an earlier run.")
def main(
    folder: Path | None, device: Device | None, quick: bool, as_json: bool, saved: BinaryIO | None
) -> None:
    """Run the benchmarks of the Falkor paper, and draw them as PNG files in FOLDER."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise click.ClickException("--device cuda needs a GPU, and torch sees none")
    if saved and not folder:
        raise click.UsageError("--saved needs a FOLDER to draw in")
    if folder:
        _require("matplotlib", "drawing")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise click.ClickException(f"cannot make {folder}: {error.strerror}") from error
    if device == "cpu" and not saved:
        _require("tinyaes", "the CPU's grid")

    figures = _read(saved) if saved else measure(device, quick, _report)
    if as_json:
        print(json.dumps(figures), flush=True)
    if folder:
        from benchmarks.paper.plots import draw

        for path in draw(figures, folder):
            click.echo(f"Wrote {path}", err=True)


def _require(package: str, work: str) -> None:
    if not find_spec(package):
        raise click.ClickException(f"{work} needs {package}. Run: pip install {package}")


def _read(file: BinaryIO) -> Figures:
    try:
        figures: Figures = json.load(file)
        if figures["version"] == 1 and figures.keys() == Figures.__required_keys__:
            return figures
    except (ValueError, KeyError, TypeError):
        pass
    raise click.ClickException(f"{file.name} is not the output of this command's --json")


def _report(cell: Cell) -> None:
    size = 8 * cell["clients"] * cell["words"]
    rates = (f"{name} {size / seconds / 1e9:.3g}" for name, seconds in cell["seconds"].items())
    click.echo(f"{cell['clients']:>7,} x {cell['words']:<9,} GB/s: {', '.join(rates)}", err=True)


if __name__ == "__main__":
    main()
