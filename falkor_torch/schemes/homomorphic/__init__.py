"""Aggregation with one server that never sees the sum: DHSA, multi-key HE and threshold BFV."""

from falkor_torch.schemes.homomorphic.averaging import Averaging, Mean, Participant
from falkor_torch.schemes.homomorphic.catalogue import PROTOCOLS
from falkor_torch.schemes.homomorphic.local import LocalConsortium

__all__ = ["PROTOCOLS", "Averaging", "LocalConsortium", "Mean", "Participant"]
