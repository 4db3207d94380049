"""The demo's learning task: a small CNN on scikit-learn's 8x8 handwritten digits."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from falkor_torch.encoding import StateDict

_TEST_IMAGES = 360
_BATCH = 24


class Digits:
    """The data, split unevenly among clients, and one model that each borrows in turn."""

    def __init__(self, clients: int) -> None:
        torch.manual_seed(0)
        images, labels = load_digits(return_X_y=True)
        self._images = torch.tensor(images, dtype=torch.float32).view(-1, 1, 8, 8) / 16
        self._labels = torch.tensor(labels)
        order = torch.randperm(len(labels))
        self._test, train = order[:_TEST_IMAGES], order[_TEST_IMAGES:]
        ends = torch.linspace(1, 2, clients).cumsum(0)
        self.shards = train.tensor_split((ends[:-1] / ends[-1] * len(train)).long())
        self._model = nn.Sequential(
            *_convolution(1, 16), *_convolution(16, 32), nn.Flatten(), nn.Linear(32 * 2 * 2, 10)
        )
        self.initial_state = self._snapshot()

    def train(self, state: StateDict, client: int) -> dict[str, Tensor]:
        """Return the model after one epoch on a client's images."""
        self._model.load_state_dict(state)
        self._model.train()
        optimiser = torch.optim.SGD(self._model.parameters(), lr=0.1, momentum=0.5)
        shard = self.shards[client]
        for batch in shard.tensor_split(max(len(shard) // _BATCH, 1)):
            loss = nn.functional.cross_entropy(
                self._model(self._images[batch]), self._labels[batch]
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        return self._snapshot()

    @torch.no_grad()
    def accuracy(self, state: StateDict) -> float:
        """Score a model on images that no client has."""
        self._model.load_state_dict(state)
        guesses = self._model.eval()(self._images[self._test]).argmax(1)
        return float((guesses == self._labels[self._test]).double().mean())

    def _snapshot(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self._model.state_dict().items()}


def _convolution(inputs: int, outputs: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
