"""Fit a logistic regression by Newton's method, with each step solved on shares.

    python examples/logistic_regression.py            # 1,000 clients and 50M synthetic rows
    python examples/logistic_regression.py --table    # a real table, beside scikit-learn

This is Algorithm 3 of the Falkor paper. No party sees a gradient or a Hessian, of one client or of
all. The table is Breast Cancer Wisconsin (Wolberg, Mangasarian, Street and Street, 1995).
"""

import json
import random
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import click
import torch
from rich.progress import track
from studies import DROPOUTS, console, output_options, plot_rounds
from torch import Tensor

import falkor_torch as ft
from falkor_torch import mpc

BATCH = 2000  # rows, which then stay in the cache


class Synthetic:
    """Rows that are drawn again from each client's seed whenever they are read."""

    ridge = 0.0
    dropouts = DROPOUTS
    reference_name = "the true coefficients"

    def __init__(self, clients: int, rows: int, features: int) -> None:
        self.clients, self._rows = clients, rows
        self.name = f"{rows:,} synthetic rows"
        coefficients = torch.randn(features + 1, generator=ft.seeded_generator(0))
        self.reference = coefficients.double() * 2 / features**0.5

    def batches(self, client: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield features of variance 1, with a column of ones, and labels."""
        generator, truth = ft.seeded_generator(client + 1), self.reference.float()
        count = len(range(client, self._rows, self.clients))
        for start in range(0, count, BATCH):
            x = torch.empty(min(BATCH, count - start), len(truth))
            x.uniform_(-(3**0.5), 3**0.5, generator=generator)[:, -1] = 1
            yield x, torch.bernoulli(torch.sigmoid(x @ truth), generator=generator)


class Table:
    """A real table, standardised and dealt out among ten clients."""

    clients = 10
    ridge = 1.0
    dropouts = 0.0
    name = "Breast Cancer Wisconsin"
    reference_name = "scikit-learn"

    def __init__(self) -> None:
        from sklearn import datasets, linear_model, preprocessing

        x, y = datasets.load_breast_cancer(return_X_y=True)
        x = preprocessing.add_dummy_feature(preprocessing.scale(x))
        central = linear_model.LogisticRegression(
            C=1 / self.ridge, fit_intercept=False, solver="newton-cholesky", tol=1e-12
        )
        self.reference = torch.tensor(central.fit(x, y).coef_[0])
        self._x, self._y = torch.tensor(x), torch.tensor(y)

    def batches(self, client: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield features, with a column of ones, and labels."""
        yield self._x[client :: self.clients], self._y[client :: self.clients]


def derivatives(model: Tensor, batches: Iterable[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    """Return the gradient and the Hessian of the log loss, added up over some rows."""
    gradient, hessian = torch.zeros_like(model), model.new_zeros(len(model), len(model))
    for x, y in batches:
        p = torch.sigmoid(x @ model.to(x.dtype))
        gradient += (p - y) @ x
        hessian += x.T @ (x * (p * (1 - p))[:, None])
    return {"gradient": gradient, "hessian": hessian}


def fit(data: Synthetic | Table, rounds: int) -> tuple[list[float], list[float], float]:
    """Return each round's step and distance from the reference, and the servers' mean time."""
    model, chance = torch.zeros_like(data.reference), random.Random(0)
    federation = ft.LocalFederation(
        derivatives(model, []),
        data.clients,
        min_clients=max(data.clients // 2, 2),
        release=mpc.Newton(ridge=data.ridge),
    )
    last_upload = solving = 0.0

    def updates(online: list[int]) -> Iterator[tuple[int, dict[str, Tensor], int]]:
        nonlocal last_upload
        for client in track(online, "Clients", console=console, transient=True):
            update = derivatives(model, data.batches(client))
            update["gradient"] += data.ridge * model / len(online)  # the servers add the Hessian's
            yield client, update, 1
        last_upload = time.perf_counter()

    steps, errors = [], []
    for number in range(1, rounds + 1):
        online = chance.sample(range(data.clients), round(data.clients * (1 - data.dropouts)))
        step = federation.aggregate(updates(online)).step["gradient"]
        solving += time.perf_counter() - last_upload
        model -= step
        steps.append(float(step.abs().max()))
        errors.append(float((model - data.reference).abs().max()))
        console.print(
            f"round {number}: {len(online):,} clients, step {steps[-1]:.1e}, "
            f"{errors[-1]:.1e} from {data.reference_name}"
        )
    return steps, errors, solving / rounds


@click.command(help=__doc__)
@click.option("--table", is_flag=True, help="Use the real table, with no dropouts.")
@click.option("--clients", default=1000, show_default=True, type=click.IntRange(3))
@click.option("--rows", default=50_000_000, show_default=True, type=click.IntRange(1))
@click.option("--features", default=100, show_default=True, type=click.IntRange(1))
@click.option("--rounds", type=click.IntRange(1), help="By default 6, or 10 for the table.")
@output_options("logistic_regression.png")
def main(
    table: bool,
    clients: int,
    rows: int,
    features: int,
    rounds: int | None,
    plot: Path,
    quick: bool,
    as_json: bool,
) -> None:
    """Run the study."""
    if quick:
        clients, rows, features = 20, 200_000, 10
    data = Table() if table else Synthetic(clients, rows, features)
    start = time.perf_counter()
    try:
        steps, errors, solving = fit(data, rounds or (10 if table else 6))
    except ft.FalkorError as error:
        raise click.ClickException(str(error)) from None
    seconds = time.perf_counter() - start
    print(
        f"{data.name}: every coefficient is within {errors[-1]:.1e} of {data.reference_name}, "
        f"after {seconds:.3g} s in all and {solving:.2g} s a round on the servers"
    )
    curves = {"Step": steps, f"Distance from {data.reference_name}": errors}
    plot_rounds(plot, f"Newton's method on {data.name}", "Largest coefficient", curves, log=True)
    if as_json:
        times = {"seconds": seconds, "server_seconds": solving}
        print(json.dumps({"max_error": errors[-1], "errors": errors, "steps": steps, **times}))


if __name__ == "__main__":
    main()
