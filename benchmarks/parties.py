"""The parties that the protocol benchmarks drive."""

import os
from collections.abc import Mapping

import torchvision
from torch import Tensor

import falkor_torch as ft

SERVERS = 3
WEIGHT = 600


def resnet18() -> dict[str, Tensor]:
    """Return a `state_dict` of 11.7 million values."""
    return dict(torchvision.models.resnet18().state_dict())


class Parties:
    """A job, its servers and some enrolled clients."""

    def __init__(
        self, model: Mapping[str, Tensor], clients: int, device: str = "cpu", servers: int = SERVERS
    ) -> None:
        identities = [ft.Identity.generate() for _ in range(servers)]
        self.model = model
        self.job = ft.Job(model, [identity.public for identity in identities], min_clients=2)
        self.round = self.job.round(0)
        self.servers = [ft.Server(self.job, identity, device=device) for identity in identities]
        self.clients = [ft.Client(self.job) for _ in range(clients)]
        for client in self.clients:
            for server, enrolment in zip(self.servers, client.enrolments(), strict=True):
                server.enrol(enrolment)

    def upload(self, client: int = 0) -> ft.Upload:
        """Mask the model."""
        return self.clients[client].mask(self.round, self.model, WEIGHT)

    def total(self) -> ft.MaskedSum:
        """Sum an upload from every client."""
        funnel = ft.Funnel(self.round, device=self.servers[0].device)
        for client in range(len(self.clients)):
            funnel.add(self.upload(client))
        return funnel.close()


def from_a_stranger(upload: ft.Upload) -> ft.Upload:
    """Return the same words under a new id, which a funnel cannot tell from a new client's."""
    return ft.Upload(upload.round, os.urandom(16), upload.nonce, upload.words)
