"""Draws the README's chart from the last line of `python -m benchmarks --json`."""

import json
import sys
from pathlib import Path

import click
from matplotlib.figure import Figure

# The start of a row's name, and what the chart calls it.
BARS = {
    "Client.mask, ResNet-18, vs Flower": "Mask a ResNet-18, vs Flower's SecAgg+",
    "Server.share, 10 x ResNet-18, vs Flower's SecAgg+ unmask": "Unmask ten, vs Flower's SecAgg+",
    "mask_sum 100 x 186,657 vs OpenSSL": "Sum masks, vs OpenSSL and an add",
    "uniform_, 100,000 x": "uniform_, vs torch's insecure generator",
    "random_, 100,000 x": "random_, vs the same",
    "normal_, 100,000 x": "normal_, vs the same",
}


@click.command()
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
def main(output: Path) -> None:
    """Read the rows of the suites kernels, roles and generators on stdin, and write a PNG."""
    rows = json.loads(sys.stdin.read().splitlines()[-1])
    shown = [next(row for row in rows if row["name"].startswith(start)) for start in BARS]
    figure = Figure(figsize=(8, 2.4), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(BARS.values()), [row["ratio"] for row in shown], color="#2a6f97")
    labels = [f"{row['ratio']:.1f}x  ({row['ours']} vs {row['baseline']})" for row in shown]
    axes.bar_label(bars, labels, padding=4)
    axes.axvline(1, color="white", linewidth=1)
    axes.set(xlim=(0, 1.7 * max(row["ratio"] for row in shown)), xticks=[])
    axes.set_title("Times as fast, on one core", loc="left")
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    figure.savefig(output, dpi=100)


if __name__ == "__main__":
    main()
