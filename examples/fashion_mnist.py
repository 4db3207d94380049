"""What the examples on Fashion-MNIST share: reading the data, training and scoring.

Fashion-MNIST is by Zalando Research (Xiao, Rasul and Vollgraf, 2017).
"""

import gzip
from pathlib import Path

import click
import numpy as np
import torch
from torch import Tensor, nn

BATCH = 50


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
    return images.to(device) / 255, labels.to(device).long()


def download() -> Path:
    """Have torchvision fetch the data, once."""
    import torchvision  # slow to load, and needed for nothing else

    try:
        return Path(
            torchvision.datasets.FashionMNIST(torch.hub.get_dir(), download=True).raw_folder
        )
    except RuntimeError as error:
        raise click.ClickException(f"{error}\nName a folder with the data: --data") from None


def train(model: nn.Module, images: Tensor, labels: Tensor, rate: float) -> None:
    """Run one local epoch."""
    model.train()
    optimiser = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.5)
    for batch in torch.randperm(len(images)).tensor_split(len(images) // BATCH):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    """Score the model."""
    guesses = torch.cat([model.eval()(batch).argmax(1) for batch in images.split(500)])
    return float((guesses == labels).double().mean())
