"""Train with differential privacy in unmodified Opacus, with secure_mode=True.

Opacus imports torchcsprng for that, which falkor_torch provides. Nothing here mentions either.
"""

import json
import warnings

import click
import torch
from opacus import PrivacyEngine
from rich.console import Console
from rich.progress import track
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRAINING_IMAGES = 1500
DELTA = 1e-4


@click.command(help=__doc__)
@click.option("--epochs", default=20, show_default=True, type=click.IntRange(1))
@click.option("--quick", is_flag=True, help="Five epochs.")
@click.option("--json", "as_json", is_flag=True, help="End with the figures as one line of JSON.")
def main(epochs: int, quick: bool, as_json: bool) -> None:
    """Run the training loop."""
    warnings.filterwarnings("ignore", "Full backward hook")  # Opacus sets this off in any model
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 8 - 0.6, torch.tensor(digits)
    training = TensorDataset(images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES])
    plain_model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))

    engine = PrivacyEngine(secure_mode=True)
    model, optimiser, loader = engine.make_private(
        module=plain_model,
        optimizer=torch.optim.SGD(plain_model.parameters(), lr=1.0),
        data_loader=DataLoader(training, batch_size=100),
        noise_multiplier=1.5,
        max_grad_norm=1.0,
    )
    for _ in track(range(5 if quick else epochs), "Training", console=Console(stderr=True)):
        for batch, answers in loader:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(batch), answers).backward()
            optimiser.step()

    guesses = model.eval()(images[TRAINING_IMAGES:]).argmax(1)
    accuracy = float((guesses == labels[TRAINING_IMAGES:]).double().mean())
    epsilon = float(engine.get_epsilon(DELTA))
    print(f"Accuracy {accuracy:.1%} at epsilon {epsilon:.2f}, delta {DELTA}")
    if as_json:
        print(json.dumps({"accuracy": accuracy, "epsilon": epsilon}))


if __name__ == "__main__":
    main()
