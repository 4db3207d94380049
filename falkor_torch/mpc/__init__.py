"""What servers can compute from their shares of a sum, without opening it."""

from falkor_torch.mpc.adaptive import FedAdagrad, FedAdam, FedYogi
from falkor_torch.mpc.newton import Newton
from falkor_torch.mpc.optimizers import FedAvg, Optimizer
from falkor_torch.mpc.plain import PlainOptimizer
from falkor_torch.mpc.release import Release

# Jobs store these tags, so none may change.
RELEASES: dict[str, type[Release]] = {
    "Newton": Newton,
    "FedAvg": FedAvg,
    "FedAdagrad": FedAdagrad,
    "FedAdam": FedAdam,
    "FedYogi": FedYogi,
}

__all__ = [
    "RELEASES",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedYogi",
    "Newton",
    "Optimizer",
    "PlainOptimizer",
    "Release",
]
