"""Wide tensors as Python's integers, and programs run on shares of them."""

import random

import numpy as np
import torch

from falkor_torch.mpc.session import DealerSession, ServerSession
from falkor_torch.parties import run_together

RING = 2**128


def to_wide(integers):
    array = np.array(integers, dtype=object)
    data = b"".join((int(x) % RING).to_bytes(16, "little") for x in array.flat)
    return torch.tensor(np.frombuffer(data, np.int64)).view(*array.shape, 2)


def to_integers(words):
    rows = words.reshape(-1, 2).tolist()
    return np.array([(high << 64) + low % 2**64 for low, high in rows], object).reshape(
        words.shape[:-1]
    )


def signed(integers):
    return (np.array(integers, object) + RING // 2) % RING - RING // 2


def split(integers, servers, modulus=RING):
    integers, draw = np.array(integers, object), random.Random(servers)
    shares = [
        np.array([draw.randrange(modulus) for _ in integers.flat], object).reshape(integers.shape)
        for _ in range(servers - 1)
    ]
    return [*shares, (integers - sum(shares)) % modulus]


def on_shares(program, *inputs, servers=3):
    """Run program(session, *shared) on (integers, scale, bound) each. Return integers and scale."""
    shares = [split(integers, servers) for integers, _, _ in inputs]

    def start(session, me):
        pairs = zip(shares, inputs, strict=True)
        return program(session, *(session.shared(to_wide(s[me]), *i[1:]) for s, i in pairs))

    def server(me):
        return (yield from start((yield from ServerSession.start(me, servers)), me))

    programs = {me: server(me) for me in range(servers)}
    programs[servers] = DealerSession.run(servers, lambda session: start(session, 0))
    *results, _ = run_together(programs).values()
    return signed(sum(to_integers(result.words) for result in results)), results[0].scale
