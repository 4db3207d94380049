"""Train a ResNet-18 on Fashion-MNIST by federated averaging, with every update masked.

    python examples/resnet18_fashion_mnist.py --data /usr/share/datasets/fashion-mnist

Fashion-MNIST is by Zalando Research (Xiao, Rasul and Vollgraf, 2017).
"""

import gzip
import json
import random
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import click
import numpy as np
import torch
import torchvision
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

import falkor_torch as ft

BATCH = 50
console = Console(stderr=True, highlight=False)


def read_idx(folder: Path, name: str, header_bytes: int) -> Tensor:
    """Read one of the four data files, packed or not, from anywhere below `folder`."""
    paths = sorted(folder.rglob(name)) + sorted(folder.rglob(f"{name}.gz"))
    if not (files := [path for path in paths if path.is_file()]):
        raise click.ClickException(f"{folder} has no {name}.gz; leave out --data to download it")
    if len({path.parent for path in files}) > 1:  # MNIST's files have the same names
        raise click.ClickException(f"{folder} has several {name}; name Fashion-MNIST's own folder")
    data = files[0].read_bytes()
    data = gzip.decompress(data) if files[0].suffix == ".gz" else data
    return torch.tensor(np.frombuffer(data, np.uint8, offset=header_bytes))


def load(folder: Path, split: str, count: int, device: str) -> tuple[Tensor, Tensor]:
    """Return the first images and labels of a split."""
    images = read_idx(folder, f"{split}-images-idx3-ubyte", 16).view(-1, 1, 28, 28)[:count]
    labels = read_idx(folder, f"{split}-labels-idx1-ubyte", 8)[:count]
    if len(images) < count:
        raise click.ClickException(f"{count:,} images are needed, but there are {len(images):,}")
    return (images.to(device) / 255).expand(-1, 3, -1, -1), labels.to(device).long()


def download() -> Path:
    """Have torchvision fetch the data, once."""
    try:
        return Path(
            torchvision.datasets.FashionMNIST(torch.hub.get_dir(), download=True).raw_folder
        )
    except RuntimeError as error:
        raise click.ClickException(f"{error}\nName a folder with the data: --data") from None


def train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    """Run one local epoch."""
    model.train()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    for batch in torch.randperm(len(images)).tensor_split(len(images) // BATCH):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    """Score the model."""
    guesses = torch.cat([model.eval()(batch).argmax(1) for batch in images.split(500)])
    return float((guesses == labels).double().mean())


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
    federation = ft.LocalFederation(model.state_dict(), clients=clients, min_clients=2)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    plain: dict[str, Tensor] = {}  # kept only to show that the masks cancel
    max_error = 0.0

    def updates(online: list[int]) -> Iterator[tuple[int, Mapping[str, Tensor], int]]:
        for i in track(online, "Training", console=console, transient=True):
            model.load_state_dict(state)
            train(model, *shards[i])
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
