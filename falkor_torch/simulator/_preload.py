"""What the fork server imports, so that the parties' processes start with it all loaded."""

from falkor_torch import ops
from falkor_torch.simulator import processes

__all__ = ["processes"]

ops.aes_backends()
