"""The optimisers in the clear, for a mean that has been opened."""

import torch
from torch import Tensor

from falkor_torch.encoding import Layout, StateDict
from falkor_torch.errors import ArgumentError, check_type
from falkor_torch.mpc.optimizers import Optimizer, store_step
from falkor_torch.tensors import real_view


class PlainOptimizer:
    """Runs an optimiser in float64, on the device of the means that it is given."""

    def __init__(self, optimizer: Optimizer) -> None:
        check_type("optimizer", optimizer, Optimizer)
        self.optimizer = optimizer
        self._moments: dict[str, dict[str, Tensor]] = {}

    @torch.inference_mode(False)  # or the moments could not change outside it
    def step(self, mean: StateDict) -> dict[str, Tensor]:
        """Take the mean update, such as `result.mean`, and return what to subtract."""
        optimized = self.optimizer.optimized(Layout.of(mean))
        step = {name: tensor.detach().resolve_conj().clone() for name, tensor in mean.items()}
        targets = {name: real_view(step[name]) for name in optimized}
        self._check_fits(targets)
        for name, target in targets.items():
            known = self._moments.get(name, {})
            moments = self._moments[name] = {k: t.to(target.device) for k, t in known.items()}
            direction = self.optimizer.direction(target.double(), moments)
            store_step(name, target, direction * self.optimizer.lr)
        return step

    def state_dict(self) -> dict[str, Tensor]:
        """Return a copy of the moments, under keys like "m/fc.weight"."""
        return {
            f"{moment}/{name}": tensor.clone()
            for name, moments in self._moments.items()
            for moment, tensor in moments.items()
        }

    @torch.inference_mode(False)
    def load_state_dict(self, state: StateDict) -> None:
        """Go on from what `state_dict` returned."""
        loaded: dict[str, dict[str, Tensor]] = {}
        for key, _, _ in Layout.of(state).entries if state else ():
            moment, _, name = key.partition("/")
            loaded.setdefault(name, {})[moment] = state[key].detach().to(torch.float64, copy=True)
        if not all(map(_are_sound, loaded.values())):
            raise ArgumentError(
                "the state must be a PlainOptimizer.state_dict(): for each name, a finite m and v "
                "of one shape, with no v below 0"
            )
        self._moments = loaded

    def _check_fits(self, targets: dict[str, Tensor]) -> None:
        """Refuse before any moment has changed."""
        known = {name: t.shape for name, each in self._moments.items() for t in each.values()}
        if known and known != {name: target.shape for name, target in targets.items()}:
            raise ArgumentError(
                "the mean's names or shapes are not those of the earlier steps; "
                "use one PlainOptimizer for each model"
            )
        for name, target in targets.items():
            if not target.double().sum().isfinite():
                raise ArgumentError(f"{name!r} holds a NaN or an infinity; skip this round")


def _are_sound(moments: dict[str, Tensor]) -> bool:
    if moments.keys() != {"m", "v"} or moments["m"].shape != moments["v"].shape:
        return False
    return bool(moments["m"].isfinite().all() and moments["v"].sqrt().isfinite().all())
