"""Falkor across machines: the services, and the classes that talk to them from Python."""

from falkor_torch.services.client import OpenRound, RemoteClient
from falkor_torch.services.coordinator import Coordinator
from falkor_torch.services.messages import Phase, Status

__all__ = ["Coordinator", "OpenRound", "Phase", "RemoteClient", "Status"]
