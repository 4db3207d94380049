"""The protocols that have a name."""

from falkor_torch.schemes import Protocol, homomorphic
from falkor_torch.schemes.pairwise import Acorn, Bell, Bonawitz
from falkor_torch.schemes.plain import Plain
from falkor_torch.schemes.shamir import Shamir, SharingSharing, Stevens, UnpackedShamir
from falkor_torch.simulator.falkor import Falkor

PROTOCOLS: dict[str, type[Protocol]] = {
    "plain": Plain,
    "falkor": Falkor,
    "shamir": Shamir,
    "shamir_unpacked": UnpackedShamir,
    "stevens": Stevens,
    "bonawitz": Bonawitz,
    "bell": Bell,
    "sharing_sharing": SharingSharing,
    "acorn": Acorn,
    **homomorphic.PROTOCOLS,
}
