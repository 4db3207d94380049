"""Train a ResNet-18 on Fashion-MNIST by federated averaging, with every update masked.

    python examples/resnet18_fashion_mnist.py --data /usr/share/datasets/fashion-mnist

Fashion-MNIST is by Zalando Research (Xiao, Rasul and Vollgraf, 2017).
"""

import json
import random
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import click
import torch
import torchvision
from fashion_mnist import BATCH, accuracy, download, load, train
from rich.console import Console
from rich.progress import track
from torch import Tensor

import falkor_torch as ft

console = Console(stderr=True, highlight=False)


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--clients", default=10, show_default=True, type=click.IntRange(3))
@click.option("--images", default=300, show_default=True, type=click.IntRange(BATCH), help="Each.")
@click.option("--rounds", default=5, show_default=True, type=click.IntRange(1))
@click.option("--device", default="cuda" if torch.cuda.is_available() else "cpu")
@click.option("--quick", is_flag=True, help="Two small rounds.")
@click.option("--json", "as_json", is_flag=True, help="End with the figures as one line of JSON.")
def main(
    data: Path | None,
    clients: int,
    images: int,
    rounds: int,
    device: str,
    quick: bool,
    as_json: bool,
) -> None:
    """Run the training loop."""
    if quick:
        clients, images, rounds = 3, 200, 2
    torch.manual_seed(0)
    chance = random.Random(0)
    folder = data or download()
    train_images, train_labels = load(folder, "train", clients * images, device)
    shards = list(zip(train_images.split(images), train_labels.split(images), strict=True))
    test = load(folder, "t10k", 500 if quick else 2000, device)

    model = torchvision.models.resnet18(num_classes=10).to(device)
    model.register_forward_pre_hook(lambda _, grey: grey[0].expand(-1, 3, -1, -1))
    federation = ft.LocalFederation(model.state_dict(), clients=clients, min_clients=2)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    plain: dict[str, Tensor] = {}  # kept only to show that the masks cancel
    max_error = 0.0

    def updates(online: list[int]) -> Iterator[tuple[int, Mapping[str, Tensor], int]]:
        for i in track(online, "Training", console=console, transient=True):
            model.load_state_dict(state)
            train(model, *shards[i], rate=0.02)
            for name, tensor in model.state_dict().items():
                plain[name] = plain.get(name, 0) + tensor.double() / len(online)
            yield i, model.state_dict(), len(shards[i][0])

    start = time.perf_counter()
    for number in range(1, rounds + 1):
        plain.clear()
        online = chance.sample(range(clients), clients - 1)  # one drops out
        state = federation.aggregate(updates(online)).mean
        model.load_state_dict(state)
        max_error = max(max_error, *(float((state[k] - plain[k]).abs().max()) for k in state))
        score = accuracy(model, *test)
        console.print(f"round {number}: accuracy {score:.1%}")

    figures = {"accuracy": score, "max_error": max_error, "seconds": time.perf_counter() - start}
    print(f"Accuracy {score:.1%}; largest difference from the plain mean {max_error:.1e}")
    if as_json:
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
