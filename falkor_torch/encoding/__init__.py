"""From a `state_dict` to ring words and back."""

from falkor_torch.encoding.fixed_point import Encoding
from falkor_torch.encoding.layout import Layout, StateDict

__all__ = ["Encoding", "Layout", "StateDict"]
