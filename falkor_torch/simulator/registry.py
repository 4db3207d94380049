"""The protocols that have a name."""

from falkor_torch.schemes import Protocol
from falkor_torch.schemes.plain import Plain
from falkor_torch.simulator.falkor import Falkor

PROTOCOLS: dict[str, type[Protocol]] = {
    "plain": Plain,
    "falkor": Falkor,
}
