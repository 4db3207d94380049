"""Parties that a test can drive round by round."""

import os

import pytest
import torch

from falkor_torch.crypto import Identity
from falkor_torch.parties import run_together
from falkor_torch.schemes import Member, Setting, session_of
from falkor_torch.schemes.homomorphic import PROTOCOLS

each_scheme = pytest.mark.parametrize("name", PROTOCOLS)


def extreme_inputs(protocol):
    """Return random inputs whose first two sums are the largest and the least."""
    setting, bound = protocol.setting, protocol.input_bound
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randint(
        -bound, bound + 1, (setting.clients, setting.length), generator=generator
    )
    inputs[:, :2] = torch.tensor([bound, -bound])
    return inputs


class Rig:
    def __init__(self, name, clients=3, length=5, rounds=3, run=None, **options):
        self.protocol = PROTOCOLS[name](Setting(clients, length, rounds=rounds), **options)
        self.inputs = extreme_inputs(self.protocol)
        identities = [Identity(bytes([i]) * 32) for i in range(clients + 1)]
        directory = [identity.public for identity in identities]
        session = session_of(run or os.urandom(16), directory)
        self.members = [
            Member(i, self.protocol.setting, identity, directory, session)
            for i, identity in enumerate(identities)
        ]
        programs = {me.id: self.protocol.set_up_client(me) for me in self.members[:-1]}
        self.states = run_together(
            programs | {clients: self.protocol.set_up_server(self.members[-1])}
        )

    def client(self, i, number):
        return self.protocol.client(
            self.members[i].in_round(number, self.states[i]), self.inputs[i]
        )

    def round(self, number, without=()):
        *clients, server = self.members
        programs = {me.id: self.client(me.id, number) for me in clients if me.id not in without}
        programs[server.id] = self.protocol.server(server.in_round(number, None))
        return run_together(programs)
