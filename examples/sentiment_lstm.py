"""Train a bidirectional LSTM on tweets: FedAvg and FedAdam on shares, against central training.

    python examples/sentiment_lstm.py --data FOLDER

These are Algorithms 4 and 5 of the Falkor paper. FOLDER holds train/*.json and test/*.json of
LEAF's Sentiment140 (Go, Bhayani and Huang, 2009; Caldas et al., 2019), and GloVe's
glove.twitter.27B.100d.txt (Pennington, Socher and Manning, 2014). Without --data, pip fetches the
4,200 rated tweets of vaderSentiment (Hutto and Gilbert, 2014).
"""

import copy
import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path

import click
import torch
from rich.progress import track
from studies import DROPOUTS, console, output_options, plot_rounds, tweets
from studies.tweets import Batch, Corpus
from torch import Tensor, nn

import falkor_torch as ft
from falkor_torch import mpc

CLIENT_LR = 0.001
CENTRAL_BATCH = 128


class Sentiment(nn.Module):
    """The paper's network, with 187,457 weights. Word vectors are public and are not trained."""

    def __init__(self, vectors: Tensor) -> None:
        super().__init__()
        self.vectors = vectors
        self.lstm = nn.LSTM(tweets.DIMENSIONS, 100, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.Linear(200, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, words: Tensor) -> Tensor:
        """Return each tweet's log odds of being positive."""
        forwards, backwards = self.lstm(self.vectors[words])[0].chunk(2, dim=2)
        last = (words.count_nonzero(1) - 1).clamp(min=0)
        ends = torch.cat([forwards[torch.arange(len(words)), last], backwards[:, 0]], dim=1)
        logits: Tensor = self.head(ends)[:, 0]
        return logits

    def learn(self, optimizer: torch.optim.Optimizer, batches: Iterable[Batch]) -> None:
        """Take a step for each batch."""
        for words, labels in batches:
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(self(words), labels).backward()
            optimizer.step()

    @torch.no_grad()
    def accuracy(self, test: Batch) -> float:
        """Score the model."""
        guesses = torch.cat([self(words) > 0 for words in test.words.split(1000)])
        return float((guesses == test.labels).double().mean())


def federated(model: Sentiment, corpus: Corpus, release: mpc.Release) -> Iterator[float]:
    """Yield the accuracy after each round. A client takes one full-batch step of Adam."""
    clients, chance = len(corpus.clients), random.Random(0)
    federation = ft.LocalFederation(
        model.state_dict(),
        clients,
        min_clients=max(clients // 2, 2),
        release=release,
        updates="changes",
    )
    state, local = model.state_dict(), copy.deepcopy(model)

    def update(client: int) -> tuple[int, dict[str, Tensor], int]:
        batch = corpus.clients[client]
        local.load_state_dict(state)
        local.learn(torch.optim.Adam(local.parameters(), CLIENT_LR, fused=True), [batch])
        change = {name: state[name] - new for name, new in local.state_dict().items()}
        return client, change, len(batch.labels)

    while True:
        online = chance.sample(range(clients), round(clients * (1 - DROPOUTS)))
        for name, step in federation.aggregate(map(update, online)).step.items():
            state[name] -= step
        yield model.accuracy(corpus.test)


def central(model: Sentiment, corpus: Corpus) -> Iterator[float]:
    """Yield the accuracy after each epoch over all clients' tweets."""
    words, labels = (torch.cat(column) for column in zip(*corpus.clients, strict=True))
    optimizer = torch.optim.Adam(model.parameters(), CLIENT_LR, fused=True)
    while True:
        order = torch.randperm(len(labels)).split(CENTRAL_BATCH)
        model.learn(optimizer, (Batch(words[rows], labels[rows]) for rows in order))
        yield model.accuracy(corpus.test)


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--rounds", default=50, show_default=True, type=click.IntRange(1))
@click.option("--tau", default=0.01, show_default=True, type=click.FloatRange(1e-12, 1))
@output_options("sentiment_lstm.png")
def main(
    data: Path | None, rounds: int, tau: float, plot: Path, quick: bool, as_json: bool
) -> None:
    """Run the study."""
    corpus = tweets.load(data)
    if quick:
        corpus, rounds = corpus._replace(clients=corpus.clients[:10]), 3
    torch.manual_seed(0)
    model = Sentiment(corpus.vectors)
    adam = mpc.FedAdam(lr=1, tau=tau, variant="falkor")
    methods = {
        "FedAvg": federated(copy.deepcopy(model), corpus, mpc.FedAvg(lr=1)),
        "FedAdam": federated(copy.deepcopy(model), corpus, adam),
        "Central": central(model, corpus),
    }
    curves: dict[str, list[float]] = {name: [] for name in methods}
    for number in track(range(1, rounds + 1), "Rounds", console=console, transient=True):
        for name, method in methods.items():
            curves[name].append(next(method))
        scores = ", ".join(f"{name} {curve[-1]:.1%}" for name, curve in curves.items())
        console.print(f"round {number}: {scores}")

    positive = float(corpus.test.labels.mean())
    title = f"{corpus.name}, {len(corpus.clients):,} clients"
    print(f"{title}: {scores}; always the commoner label {max(positive, 1 - positive):.1%}")
    plot_rounds(plot, title, "Test accuracy", curves)
    if as_json:
        weights = sum(parameter.numel() for parameter in model.parameters())
        sizes = {"clients": len(corpus.clients), "weights": weights}
        print(json.dumps({"data": corpus.name, **sizes, "accuracy": curves}))


if __name__ == "__main__":
    main()
