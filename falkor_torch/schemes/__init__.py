"""Other protocols for secure aggregation, as party programs, and the blocks that they share."""

from falkor_torch.schemes.member import Member, session_of
from falkor_torch.schemes.protocol import INPUT, Protocol, RoundProgram, Total
from falkor_torch.schemes.setting import Setting

Round = RoundProgram  # the name by which plugins import it

__all__ = ["INPUT", "Member", "Protocol", "Round", "RoundProgram", "Setting", "Total", "session_of"]
