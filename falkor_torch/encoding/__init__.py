"""From a `state_dict` to ring words and back, a range at a time."""

from falkor_torch.encoding.codec import Codec
from falkor_torch.encoding.compact import CompactEncoding
from falkor_torch.encoding.fixed_point import Encoding
from falkor_torch.encoding.layout import Layout, Model, StateDict, tensors_of
from falkor_torch.encoding.sections import Section
from falkor_torch.encoding.words import WordEncoding

__all__ = [
    "Codec",
    "CompactEncoding",
    "Encoding",
    "Layout",
    "Model",
    "Section",
    "StateDict",
    "WordEncoding",
    "tensors_of",
]
