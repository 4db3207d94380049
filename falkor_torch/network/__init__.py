"""HTTP over pinned TLS, and the driver that runs party programs across it."""

from falkor_torch.network.address import Address
from falkor_torch.network.links import Peer, PeerLinks, run_over_tls

__all__ = ["Address", "Peer", "PeerLinks", "run_over_tls"]
