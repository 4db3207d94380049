"""The jobs that a strategy makes."""

from dataclasses import dataclass

import torch

from falkor_torch.aggregation import Job, Privacy
from falkor_torch.aggregation.output import Updates
from falkor_torch.crypto import Identity, PublicIdentity
from falkor_torch.encoding import Encoding, Layout, StateDict
from falkor_torch.errors import ArgumentError
from falkor_torch.flower import arrays, metrics


@dataclass(frozen=True)
class JobTerms:
    """What the user of the strategy has chosen for its jobs."""

    min_clients: int
    encoding: Encoding
    privacy: Privacy | None = None
    updates: Updates | None = None

    def __post_init__(self) -> None:
        # So that a mistake shows at once, and not when the helpers have been found.
        servers = [Identity.generate().public for _ in range(2)]
        self.job(self.layout({"trial": torch.empty(1, device="meta")}), servers, self.min_clients)
        if self.privacy is not None and self.privacy.rounds is None:
            raise ArgumentError(
                "privacy= needs a budget in Flower; give Privacy rounds=, or use Privacy.for_budget"
            )

    def layout(self, template: StateDict) -> Layout:
        """Return what clients send for a model. Under privacy that has no metrics."""
        sent = {name: tensor.to(arrays.widened(tensor.dtype)) for name, tensor in template.items()}
        return Layout.of(sent if self.privacy else metrics.placeholder() | sent)

    def job(self, layout: Layout, servers: list[PublicIdentity], clients: int) -> Job:
        """Return a new job."""
        return Job(
            layout,
            servers,
            min_clients=self.min_clients,
            max_clients=clients,
            encoding=self.encoding,
            privacy=self.privacy,
            updates=self.updates,
        )
