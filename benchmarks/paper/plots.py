"""Draws the figures. This needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from PIL import Image

from benchmarks.gpu_baselines import BYTEWISE, PAPER, PAPER_TUNED
from benchmarks.paper import twitter
from benchmarks.paper.contenders import CORE, GPU, OPENSSL, TINY_AES
from benchmarks.paper.figures import Cell, Figures

# The panels of each heat map: a contender and its baseline, or None for the contender's own rate.
_HEAT_MAPS: dict[str, dict[str, list[tuple[str, str | None]]]] = {
    "cpu": {"grid": [(CORE, None), (CORE, OPENSSL), (CORE, TINY_AES)]},
    "cuda": {
        "grid": [(GPU, None), (GPU, PAPER.name), (GPU, PAPER_TUNED.name)],
        "figure-6": [(PAPER.name, CORE), (GPU, CORE)],
        "figure-7": [(PAPER.name, BYTEWISE.name), (GPU, BYTEWISE.name)],
    },
}
_QUOTED_SECONDS = {"a Xeon core": 10 * 3600, "a V100": 10 * 60}
_TIME_TICKS = {"1 ms": 1e-3, "10 ms": 0.01, "0.1 s": 0.1, "1 s": 1, "10 s": 10, "1 min": 60}
_TIME_TICKS |= {"10 min": 600, "1 h": 3600, "10 h": 36_000, "4 days": 4 * 86_400}


def draw(figures: Figures, folder: Path) -> list[Path]:
    """Write the PNG files of a run."""
    device = figures["device"]
    drawn = {name: _heat_maps(figures["grid"], maps) for name, maps in _HEAT_MAPS[device].items()}
    drawn["figure-11"] = _study(figures["study"], figures["training_seconds"])
    paths = []
    for name, figure in drawn.items():
        figure.suptitle(figures["machine"], size="small", color="dimgrey")
        paths.append(path := folder / f"paper-{device}-{name}.png")
        figure.savefig(path, dpi=100)
        Image.open(path).convert("RGB").quantize().save(path, optimize=True)  # a third of the size
    return paths


def _heat_maps(cells: Sequence[Cell], panels: Sequence[tuple[str, str | None]]) -> Figure:
    figure = Figure(figsize=(0.8 + 4.1 * len(panels), 4.4), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), sharey=True), panels, strict=True):
        _heat_map(axes, cells, *panel)
    figure.axes[0].set_ylabel("clients")
    figure.supxlabel("* scaled up from a fraction of the work", size="small")
    return figure


def _heat_map(axes: Axes, cells: Sequence[Cell], name: str, baseline: str | None) -> None:
    clients = sorted({cell["clients"] for cell in cells})
    words = sorted({cell["words"] for cell in cells})
    places = [(clients.index(cell["clients"]), words.index(cell["words"])) for cell in cells]
    values = np.empty((len(clients), len(words)))
    for place, cell in zip(places, cells, strict=True):
        work = cell["seconds"][baseline] if baseline else 8e-9 * cell["clients"] * cell["words"]
        values[place] = work / cell["seconds"][name]
    # A ratio's colours start from 1, so that a narrow spread does not look like a large one.
    shade = LogNorm(min(values.min(), 1) if baseline else values.min(), values.max())
    axes.imshow(values, cmap="viridis", norm=shade, origin="lower", aspect="auto")
    for place, cell in zip(places, cells, strict=True):
        value = values[place]
        scaled = min(cell["fraction"][name], cell["fraction"][baseline or name]) < 1
        label = (f"{value:.2g}" if value < 1 else f"{value:.{int(value < 100)}f}") + "*" * scaled
        colour = "black" if shade(value) > 0.6 else "white"
        axes.text(place[1], place[0], label, ha="center", va="center", color=colour, size=9)
    axes.set_title(f"{name}\n" + (f"speed-up over {baseline}" if baseline else "GB/s"), size=10)
    axes.set_xticks(range(len(words)), [EngFormatter("B")(8 * n) for n in words], size=9)
    axes.set_yticks(range(len(clients)), [f"{count:,}" for count in clients], size=9)
    axes.set_xlabel("stream length")


def _study(cells: Sequence[Cell], training_seconds: Sequence[float]) -> Figure:
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    axes = figure.subplots()
    clients = [cell["clients"] for cell in cells]

    def line(label: str, seconds: Sequence[float], whole: Sequence[bool], style: str) -> None:
        totals = twitter.ROUNDS * np.array(seconds)
        (drawn,) = axes.plot(clients, totals, style, marker="o", mfc="white")
        axes.plot(np.compress(whole, clients), totals[np.array(whole)], "o", c=drawn.get_color())
        end = f"{totals[-1] / 60:.3g} min" if totals[-1] >= 60 else f"{totals[-1]:.2g} s"
        drawn.set_label(f"{label}\n{end} at {clients[-1]:,} clients")

    for name in cells[0]["seconds"]:
        if name not in {TINY_AES, PAPER_TUNED.name, BYTEWISE.name}:
            whole = [cell["fraction"][name] == 1 for cell in cells]
            line(f"server: {name}", [cell["seconds"][name] for cell in cells], whole, "-")
    line("client: training on a CPU core", training_seconds, [False] * len(cells), "--")
    for (hardware, seconds), marker in zip(_QUOTED_SECONDS.items(), "x+", strict=True):
        label = f"quoted: the paper's total with {hardware}"
        axes.plot(twitter.CLIENTS, seconds, marker, c="black", ms=9, label=label)
    axes.set(xscale="log", yscale="log", xlabel="clients")
    low, high = axes.get_ylim()
    ticks = {label: at for label, at in _TIME_TICKS.items() if low <= at <= high}
    axes.set_yticks(list(ticks.values()), list(ticks))
    axes.set_xticks(clients[:-1], [f"{count:,}" for count in clients[:-1]])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.set_title(f"A round of {twitter.WORDS:,} weights, times {twitter.ROUNDS}", size=10)
    axes.legend(
        loc="center left", bbox_to_anchor=(1, 0.5), fontsize=9, labelspacing=1, frameon=False
    )
    figure.supxlabel("hollow points are scaled up from a fraction of a round", size="small")
    return figure
