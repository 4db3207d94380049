"""Falkor for Flower's Message API: a mod for the ClientApp, and a wrapper for the strategy."""

from falkor_torch.flower.arrays import to_record, to_state_dict
from falkor_torch.flower.mod import falkor_mod
from falkor_torch.flower.strategy import FalkorStrategy

__all__ = ["FalkorStrategy", "falkor_mod", "to_record", "to_state_dict"]
