"""The plainest driver: every party in this thread, and no message lost."""

from collections.abc import Mapping
from typing import TypeVar

from falkor_torch.parties.party import Party
from falkor_torch.parties.program import PartyId, Program

T = TypeVar("T")


def run_together(programs: Mapping[PartyId, Program[T]]) -> dict[PartyId, T]:
    """Run programs to their ends and return their results, or raise the first abort."""
    parties = {me: Party(me, program) for me, program in programs.items()}
    while running := [party for party in parties.values() if not party.done]:
        if not any(party.ready for party in running):
            running[0].time_out()
        for party in running:
            for envelope in party.run():
                if envelope.receiver in parties:
                    parties[envelope.receiver].receive(envelope)
            if party.done:
                for other in running:
                    other.lose(party.me, "had already finished")
    return {me: party.result for me, party in parties.items()}
