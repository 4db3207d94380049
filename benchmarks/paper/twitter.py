"""The paper's Twitter study: its sizes, and the time that a client spends on training."""

import torch
from torch import Tensor, nn

from benchmarks.measure import best_times

CLIENTS = 254_555
WORDS = 186_657
ROUNDS = 50
_TRAINING_TWEETS = 0.9 * 1_194_933
_EMBEDDING = 100

# The paper gives neither, nor the number of local epochs, which is taken as one.
_TOKENS = 25
_BATCH = 32


class _Sentiment(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(_EMBEDDING, 100, bidirectional=True)
        self.head = nn.Sequential(nn.Linear(200, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, embeddings: Tensor) -> Tensor:
        _, (last, _) = self.lstm(embeddings)
        logits: Tensor = self.head(torch.cat([*last], dim=1))
        return logits


def training_seconds(clients: int, repeats: int) -> float:
    """Return one client's time in a round, scaled up from a step on random embeddings."""
    tweets = _TRAINING_TWEETS / clients
    batch = min(_BATCH, round(tweets))
    model = _Sentiment()
    optimizer = torch.optim.Adam(model.parameters())
    embeddings, labels = torch.randn(_TOKENS, batch, _EMBEDDING), torch.ones(batch, 1)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(embeddings), labels).backward()
        optimizer.step()

    step()  # Adam makes its state
    (seconds,) = best_times(step, repeats=repeats)
    return seconds * tweets / batch
