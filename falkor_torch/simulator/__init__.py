"""Compares aggregation protocols on your own sizes and network."""

from falkor_torch.simulator.latencies import read_latencies
from falkor_torch.simulator.links import Network
from falkor_torch.simulator.registry import PROTOCOLS
from falkor_torch.simulator.report import Cost, Report
from falkor_torch.simulator.virtual import simulate

__all__ = ["PROTOCOLS", "Cost", "Network", "Report", "read_latencies", "simulate"]
