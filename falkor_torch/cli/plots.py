"""Draws the results of a sweep. This needs matplotlib."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from falkor_torch.simulator.sweep import OK, Row, Sweep

_PANELS = {
    "seconds": ("A round, end to end", "s"),
    "client_seconds": ("A client's computation", "s"),
    "server_seconds": ("The server's computation", "s"),
    "amortised_seconds": ("A round with its share of the set-up", "s"),
    "client_bytes_sent": ("Sent by a client", "B"),
    "server_bytes_received": ("Received by the server", "B"),
}
_MARKERS = "o*sDv^P<X>hdp"
_COLOURS = [colormaps["tab20"](i) for i in (14, 6, 0, 1, 18, 2, 4, 8, 10, 12, 16, 5, 9, 3, 19, 11)]


def plot_sweep(sweep: Sweep, rows: Sequence[Row], table: Path) -> list[Path]:
    """Plot against the field with the most values, once for each choice of the other fields."""
    varied = [name for name in sweep.varied if name != "protocol"]
    across = max(varied, key=lambda name: len(sweep.axes[name]), default="clients")
    others = [name for name in varied if name != across]
    figures = defaultdict(list)
    for row in rows:
        if row["outcome"] == OK:
            figures[tuple(f"{name}={_label(row[name])}" for name in others)].append(row)
    fixed = [
        f"{name}={_label(values[0])}"
        for name, values in sweep.axes.items()
        if name not in {"protocol", across, *others}
    ]
    paths = []
    for choice, its_rows in figures.items():
        paths.append(table.with_name("-".join([table.stem, *choice]) + ".png"))
        figure = _draw(sweep, its_rows, across)
        figure.suptitle(",  ".join([*choice, *fixed]), wrap=True)
        figure.savefig(paths[-1], dpi=100)
    return paths


def _draw(sweep: Sweep, rows: Sequence[Row], across: str) -> Figure:
    figure = Figure(figsize=(14, 8), layout="constrained")
    values = sorted(sweep.axes[across])
    # A logarithmic axis has no place for 0 or for no limit, so those space the values evenly.
    places = values if 0 < values[0] <= values[-1] < math.inf else range(1, 1 + len(values))
    styles = dict(
        zip(
            sweep.protocols, zip(itertools.cycle(_COLOURS), itertools.cycle(_MARKERS)), strict=False
        )
    )
    for axes, (column, (title, unit)) in zip(
        figure.subplots(2, 3).flat, _PANELS.items(), strict=True
    ):
        for name in sweep.axes["protocol"]:
            samples = defaultdict(list)
            for row in rows:
                if row["protocol"] == name:
                    samples[places[values.index(row[across])]].append(row[column])
            spared = (
                any(sweep.axes.get("dropped", ())) and not sweep.protocols[name].tolerates_dropouts
            )
            label = f"{name} (no dropouts)" if spared else name
            _draw_line(axes, samples, label, *styles[name], dashed=spared)
        axes.set(title=title, xlabel=across, yscale="log")
        axes.set_xscale("log" if places is values else "linear")
        axes.set_xticks(places, map(_label, values))
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter(EngFormatter(unit))
        low, high = axes.get_ylim()
        if high < 200 * low:  # where the powers of ten alone are too few to read by
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    _add_legend(figure)
    return figure


def _add_legend(figure: Figure) -> None:
    """Show names as they are: matplotlib would hide `_name`, and read `$name$` as mathematics."""
    lines = figure.axes[0].get_lines()
    legend = figure.legend(lines, [""] * len(lines), loc="outside lower center", ncols=7)
    for text, line in zip(legend.get_texts(), lines, strict=True):
        text.set(text=line.get_label(), parse_math=False, usetex=False)


def _draw_line(
    axes: Axes,
    samples: dict[float, list[float]],
    label: str,
    colour: tuple[float, float, float, float],
    marker: str,
    *,
    dashed: bool,
) -> None:
    """Draw the median of the repeats, in a band from the least to the most."""
    if samples:
        places, repeats = zip(*sorted(samples.items()), strict=True)
        medians = list(map(statistics.median, repeats))
        axes.plot(
            places, medians, "--" if dashed else "-", color=colour, marker=marker, label=label
        )
        lowest, highest = (list(map(end, repeats)) for end in (min, max))
        axes.fill_between(places, lowest, highest, color=colour, alpha=0.15, linewidth=0)


def _label(value: float) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "unlimited" if value == math.inf else f"{value:.12g}"
