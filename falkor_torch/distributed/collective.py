"""A mask sum that every rank asks for, and gets."""

import torch
import torch.distributed as dist
from torch import Tensor

from falkor_torch import labels, wire
from falkor_torch.distributed.links import reporting_loss, seal, subkey
from falkor_torch.distributed.parts import pieces, zero_total
from falkor_torch.errors import ArgumentError, ProtocolError


def mask_sum(
    keys: Tensor, ivs: Tensor, n: int, *, group: dist.ProcessGroup | None = None
) -> Tensor:
    """Compute `ft.mask_sum` together. All ranks pass the same arguments, and all get the sum.

    The keys stay where they are, and the partial sums are sealed under a hash of them.

    Args:
        keys: uint8[C, 32], on the device that this rank computes on.
        ivs: uint8[C, 16], on the same device.
        n: How many words.
        group: By default, the one that `torch.distributed.init_process_group` made.

    Raises:
        ProtocolError: The ranks' arguments differ, or a rank was lost.
    """
    total = zero_total(keys, ivs, n)
    if not dist.is_initialized():
        raise ArgumentError("call torch.distributed.init_process_group first, or use workers()")
    group = group or dist.group.WORLD
    link = keys.device if dist.get_backend(group) == "nccl" else torch.device("cpu")
    me, ranks = dist.get_rank(group), dist.get_world_size(group)
    rows = wire.bytes_of(torch.cat([keys, ivs], 1))
    key = wire.sha256([labels.DISTRIBUTED, len(total).to_bytes(8), rows])

    def from_all(own: Tensor) -> list[Tensor]:
        each = [torch.empty_like(own, device=link) for _ in range(ranks)]
        with reporting_loss():
            dist.all_gather(each, own.to(link), group)
        return each

    agreed = torch.tensor(list(subkey(key, b"agreed")), dtype=torch.uint8, device=link)
    if not all(torch.equal(theirs, agreed) for theirs in from_all(agreed)):
        raise ProtocolError("the ranks' keys, ivs or n differ; pass the same on every rank")
    for piece in pieces(len(total), ranks):
        parts = from_all(seal(piece.part(me, keys, ivs), piece.key(me, key)))
        for rank in range(ranks):
            piece.add_sealed(total, rank, parts[rank], key)
        del parts  # or two pieces would be held at once
    return total
