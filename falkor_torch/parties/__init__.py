"""Protocols as generators that touch no socket or clock, so that any driver can run them."""

from falkor_torch.parties.local import run_together
from falkor_torch.parties.party import Envelope, Party
from falkor_torch.parties.program import Expect, Inbox, PartyId, Program, Send

__all__ = ["Envelope", "Expect", "Inbox", "Party", "PartyId", "Program", "Send", "run_together"]
