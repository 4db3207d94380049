"""Points around four centres, and a network that tells them apart."""

import torch
from torch import Tensor, nn

FEATURES, CLASSES = 16, 4


def new_model() -> nn.Module:
    """Return the same untrained network each time."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(FEATURES, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, CLASSES)
    )


def load_data(partition: int) -> tuple[Tensor, Tensor]:
    """Make up a client's examples. Each client has another number of them."""
    draws = torch.Generator().manual_seed(partition)
    labels = torch.randint(CLASSES, [200 + 100 * partition], generator=draws)
    noise = torch.randn(len(labels), FEATURES, generator=draws)
    return noise + 3 * torch.eye(CLASSES, FEATURES)[labels], labels


def fit(model: nn.Module, points: Tensor, labels: Tensor) -> float:
    """Take some steps of gradient descent, and return the last loss."""
    for _ in range(20):
        loss = nn.functional.cross_entropy(model(points), labels)
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.sub_(0.2 * parameter.grad)  # type: ignore[operator]
    return loss.item()


def accuracy(model: nn.Module, points: Tensor, labels: Tensor) -> float:
    """Return the share of points that the model labels rightly."""
    return float((model.eval()(points).argmax(1) == labels).float().mean())
