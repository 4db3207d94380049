"""Train a small CNN on Fashion-MNIST through DHSA and multi-key HE, beside plain FedAvg.

    python examples/one_server_fashion_mnist.py --data /usr/share/datasets/fashion-mnist

There is one server, which sees neither an update nor the model. Each run sets up once.
Fashion-MNIST is by Zalando Research (Xiao, Rasul and Vollgraf, 2017).
"""

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import click
import torch
from fashion_mnist import BATCH, accuracy, download, load, train
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from falkor_torch.schemes.homomorphic import PROTOCOLS, Averaging, LocalConsortium

PLAIN = "plain"
BOUND = 8.0  # on every parameter; a client beyond it would raise
console = Console(stderr=True, highlight=False)

Data = tuple[Tensor, Tensor]


class Run(NamedTuple):
    """The accuracy after each round, and what aggregation cost in error and in time."""

    accuracies: list[float]
    max_error: float
    aggregation_seconds: float


def new_model() -> nn.Module:
    """Return the same untrained network each time."""
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, 8), (8, 16)):
        layers += [nn.Conv2d(inputs, outputs, 5), nn.MaxPool2d(2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10))
    for layer in model:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    return model


def plain_mean(states: Sequence[Mapping[str, Tensor]], weights: Sequence[int]) -> dict[str, Tensor]:
    """Average in the open."""
    shares = torch.tensor(weights, dtype=torch.float64) / sum(weights)
    return {k: (torch.stack([s[k] for s in states], -1) * shares).sum(-1) for k in states[0]}


def federate(scheme: str, shards: Sequence[Data], test: Data, rounds: int) -> Run:
    """Run federated averaging, weighted by the clients' numbers of images."""
    model, weights = new_model(), [len(labels) for _, labels in shards]
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    consortium = None
    if scheme != PLAIN:
        consortium = LocalConsortium(
            Averaging(
                scheme,
                state,
                clients=len(shards),
                bound=BOUND,
                max_weight=max(weights),
                rounds=rounds,
            )
        )

    accuracies, max_error, seconds = [], 0.0, 0.0
    for _ in track(range(rounds), scheme, console=console, transient=True):
        trained = []
        for shard in shards:
            model.load_state_dict(state)
            train(model, *shard, rate=0.03)
            trained.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
        state = plain = plain_mean(trained, weights)
        if consortium is not None:
            start = time.perf_counter()
            state = consortium.aggregate(
                zip(range(len(shards)), trained, weights, strict=True)
            ).mean
            seconds += time.perf_counter() - start
        max_error = max(max_error, *(float((state[k] - plain[k]).abs().max()) for k in state))
        model.load_state_dict(state)
        accuracies.append(accuracy(model, *test))
        console.print(f"{scheme}, round {len(accuracies)}: accuracy {accuracies[-1]:.1%}")
    return Run(accuracies, max_error, seconds)


def draw(runs: Mapping[str, Run], path: Path) -> None:
    """Plot each run's accuracy."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for (scheme, run), marker in zip(runs.items(), "ox+12", strict=False):
        axes.plot(range(1, len(run.accuracies) + 1), run.accuracies, marker=marker, label=scheme)
    axes.set(title="Federated averaging on Fashion-MNIST", xlabel="Round", ylabel="Test accuracy")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot write the plot: {error}") from None


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--scheme",
    "schemes",
    multiple=True,
    default=("dhsa", "mkhe_v2"),
    show_default=True,
    type=click.Choice(list(PROTOCOLS)),
)
@click.option("--clients", default=10, show_default=True, type=click.IntRange(2))
@click.option("--images", default=2000, show_default=True, type=click.IntRange(BATCH), help="Each.")
@click.option("--rounds", default=10, show_default=True, type=click.IntRange(1))
@click.option(
    "--plot",
    default="one_server_accuracy.png",
    show_default=True,
    type=click.Path(dir_okay=False, path_type=Path),
)
@click.option("--quick", is_flag=True, help="Three small rounds.")
@click.option("--json", "as_json", is_flag=True, help="End with the figures as one line of JSON.")
def main(
    data: Path | None,
    schemes: tuple[str, ...],
    clients: int,
    images: int,
    rounds: int,
    plot: Path,
    quick: bool,
    as_json: bool,
) -> None:
    """Train once for each scheme, from the same start."""
    if quick:
        images, rounds = 200, 3
    folder = data or download()
    train_images, train_labels = load(folder, "train", clients * images, "cpu")
    shards = list(zip(train_images.split(images), train_labels.split(images), strict=True))
    test = load(folder, "t10k", 500 if quick else 10_000, "cpu")

    runs = {name: federate(name, shards, test, rounds) for name in dict.fromkeys((PLAIN, *schemes))}
    for name, run in runs.items():
        print(
            f"{name}: accuracy {run.accuracies[-1]:.1%}; "
            f"largest difference from the plain mean {run.max_error:.1e}"
        )
    draw(runs, plot)
    print(f"Wrote {plot}")
    if as_json:
        figures = {n: {"accuracy": run.accuracies[-1], **run._asdict()} for n, run in runs.items()}
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
