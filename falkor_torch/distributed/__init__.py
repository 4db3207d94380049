"""One server's mask sum, spread over the processes that `torchrun` starts.

torch.distributed neither encrypts nor authenticates its links, so every key and every partial sum
that crosses one is sealed.
"""

from falkor_torch.distributed.collective import mask_sum
from falkor_torch.distributed.team import workers
from falkor_torch.ops.masks import MaskSum

__all__ = ["MaskSum", "mask_sum", "workers"]
