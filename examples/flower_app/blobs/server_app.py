"""What the SuperLink runs."""

import torch
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy

from blobs.task import new_model
from falkor_torch.flower import FalkorStrategy

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Train, and save the model."""
    config = context.run_config
    clients = int(config["clients"])
    strategy: Strategy = FedAvg(min_available_nodes=clients, min_train_nodes=clients)
    strategy = FalkorStrategy(strategy, min_clients=2, helpers=int(config["helpers"]))
    result = strategy.start(grid, ArrayRecord(new_model().state_dict()), int(config["rounds"]))
    losses = [metrics["loss"] for metrics in result.train_metrics_clientapp.values()]
    accuracies = [metrics["accuracy"] for metrics in result.evaluate_metrics_clientapp.values()]
    saved = {
        "model": result.arrays.to_torch_state_dict(),
        "losses": losses,
        "accuracies": accuracies,
    }
    torch.save(saved, str(config["output"]))
