"""`falkor demo`: federated training through real rounds, beside plain FedAvg."""

import json
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import TypeAlias

import click
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from falkor_torch import ops
from falkor_torch.aggregation import LocalFederation
from falkor_torch.encoding import StateDict

CLIENTS = 20
SERVERS = 3
DROPOUTS = 2

Updates: TypeAlias = dict[int, tuple[StateDict, int]]  # each client's model and weight


@click.command()
@click.option("--rounds", default=20, show_default=True, type=click.IntRange(1, 10_000))
@click.option("--quick", is_flag=True, help="Stop after three rounds.")
@click.option("--json", "as_json", is_flag=True, help="End with the figures as one line of JSON.")
def demo(rounds: int, quick: bool, as_json: bool) -> None:
    """Train a small CNN on handwritten digits through secure aggregation."""
    if not find_spec("sklearn"):
        raise click.ClickException(
            "the demo's data comes with the 'demo' extra: pip install scikit-learn"
        )
    ops.aes_backends()  # compile before the clock starts
    figures = _train(min(rounds, 3) if quick else rounds, Console(stderr=True, highlight=False))
    click.echo(
        f"Accuracy through Falkor      {figures['accuracy']:.1%}\n"
        f"Accuracy of plain FedAvg     {figures['plain_accuracy']:.1%}\n"
        f"Largest difference in a mean {figures['max_error']:.1e}\n"
        f"Time spent masking           {figures['masking_seconds']:.3f} s\n"
        f"Time spent unmasking         {figures['unmasking_seconds']:.3f} s\n"
        f"Time spent training          {figures['training_seconds']:.3f} s"
    )
    if as_json:
        click.echo(json.dumps(figures))


def _train(rounds: int, console: Console) -> dict[str, float]:
    from falkor_torch.cli.digits import Digits  # needs the extra

    task = Digits(CLIENTS)
    secure: StateDict = task.initial_state
    plain = secure
    parties = _Parties(secure)
    chance = random.Random(0)
    max_error = 0.0
    console.print(f"{CLIENTS} clients, {SERVERS} servers, {DROPOUTS} dropouts in every round")

    def train_all(state: StateDict, online: list[int]) -> Updates:
        return {i: (task.train(state, i), len(task.shards[i])) for i in online}

    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        for number in progress.track(range(1, rounds + 1), description="Training"):
            online = chance.sample(range(CLIENTS), CLIENTS - DROPOUTS)
            with parties.timing("training"):
                updates = train_all(secure, online)
            secure = parties.run_round(secure, updates)
            plain = _plain_mean(train_all(plain, online))
            errors = (
                (secure[name] - mean).abs().max() for name, mean in _plain_mean(updates).items()
            )
            max_error = max(max_error, *map(float, errors))
            dropped = " and ".join(str(i) for i in range(CLIENTS) if i not in online)
            console.print(
                f"round {number:>2}: accuracy {task.accuracy(secure):6.1%}, without {dropped}"
            )
    return {
        "accuracy": task.accuracy(secure),
        "plain_accuracy": task.accuracy(plain),
        "max_error": max_error,
        **{f"{step}_seconds": seconds for step, seconds in parties.seconds.items()},
    }


class _Parties:
    """A federation, and the time that each step has taken."""

    def __init__(self, template: StateDict) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._federation = LocalFederation(
            template, CLIENTS, min_clients=CLIENTS // 2, servers=SERVERS
        )
        self._federation.aggregate((i, template, 1) for i in range(CLIENTS))  # which enrols them

    def run_round(self, model: StateDict, updates: Updates) -> StateDict:
        with ExitStack() as unmasking:

            def handed_in() -> Iterator[tuple[int, StateDict, int]]:
                with self.timing("masking"):  # each is masked before the next is asked for
                    yield from ((i, *update) for i, update in updates.items())
                unmasking.enter_context(self.timing("unmasking"))

            return self._federation.aggregate(handed_in(), model=model).mean

    @contextmanager
    def timing(self, step: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[step] += time.perf_counter() - start


def _plain_mean(updates: Updates) -> dict[str, Tensor]:
    states = list(updates.values())
    total = sum(weight for _, weight in states)
    means = {}
    for name, like in states[0][0].items():
        mean = sum((s[name].double() * w for s, w in states), like.new_zeros(()).double()) / total
        means[name] = (mean if like.is_floating_point() else mean.round()).to(like.dtype)
    return means
