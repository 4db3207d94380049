"""Nothing serves twice, and what the server sees is hidden."""

import copy
import pickle
from collections import Counter
from dataclasses import replace

import pytest
import torch

from falkor_torch.errors import ArgumentError, ProtocolError
from falkor_torch.lattice import Ring, samplers
from falkor_torch.schemes import INPUT, Member
from falkor_torch.schemes.bodies import pack_table, unpack_table, unpack_words
from falkor_torch.schemes.homomorphic import PROTOCOLS, dhsa, keys
from falkor_torch.schemes.relay import KEYS
from falkor_torch.simulator import simulate
from tests.homomorphic.rig import Rig, each_scheme
from tests.lattice.integers import centred_integers
from tests.tools import in_a_fork


def spy(monkeypatch, owner, name, note):
    real = getattr(owner, name)

    def noted(*arguments):
        note(*arguments)
        return real(*arguments)

    monkeypatch.setattr(owner, name, noted)


@each_scheme
def test_no_seed_or_public_polynomial_serves_twice_even_after_an_abort(name, monkeypatch):
    clients, drawn, shared, masks = 3, Counter(), set(), []
    monkeypatch.setattr(PROTOCOLS[name], "slice_length", 4)
    spy(monkeypatch, Ring, "uniform", lambda _, seed, blocks: drawn.update([seed]))
    for sampler in ("words", "ternary", "gaussian"):
        spy(monkeypatch, samplers, sampler, lambda seed, *_: drawn.update([seed]))
    spy(
        monkeypatch, dhsa, "generate", lambda a, seed, *_: masks.append((a, seed.numpy().tobytes()))
    )
    uses = {}

    def note_use(self, me, purpose):
        seed = real_shared(self, me, purpose)
        shared.add(seed)
        uses.setdefault(seed, set()).add((attempt, me.round, me.state is None, purpose))
        return seed

    real_shared = keys.Keys.shared
    monkeypatch.setattr(keys.Keys, "shared", note_use)
    options = {"batch_rounds": 2} if name == "dhsa" else {}
    for attempt in range(2):  # with the same identities and run id, as after a careless restart
        before = set(drawn)
        rig = Rig(name, clients, 5, rounds=4, run=b"same", **options)
        for number in range(3):
            rig.round(number)
        with pytest.raises(ProtocolError, match="input"):
            rig.round(3, without=[attempt])
        assert len(drawn) > len(before)

    assert all(len(places) == 1 for places in uses.values())
    pair_seeds = 2 * 3 * name.startswith("mkhe")  # both ends draw each part of a share of zero
    own = sorted(count for seed, count in drawn.items() if seed not in shared)
    assert own == [1] * (len(own) - pair_seeds) + [2] * pair_seeds
    assert max(drawn[seed] for seed in shared) <= 2 * clients
    # A seed meets one public seed for each slice of its own round.
    assert set(Counter(seed for _, seed in set(masks)).values()) == ({2} if masks else set())
    assert bool(masks) == (name == "dhsa")


def test_a_round_has_its_own_masks_even_if_its_caller_keeps_the_session(monkeypatch):
    rig, drawn = Rig("mkhe_v1"), Counter()
    monkeypatch.setattr(
        Member, "in_round", lambda me, number, state: replace(me, round=number, state=state)
    )
    spy(monkeypatch, Ring, "uniform", lambda _, seed, blocks: drawn.update([seed]))
    for number in range(2):
        rig.round(number)
    assert list(drawn.values()) == [3, 3]


def test_an_earlier_runs_group_key_is_refused():
    leader = Rig("mkhe_v2").members[0]
    earlier, later = keys.receive_group_key(leader), keys.receive_group_key(leader)
    sent = next(earlier)
    next(later), next(later)
    with pytest.raises(ProtocolError, match="another run"):
        later.send({3: unpack_table(sent.bodies[3], 3)[0]})


@each_scheme
def test_rounds_run_once_and_in_order(name):
    rig = Rig(name, rounds=2)
    rig.round(0)
    for number in (0, 2):
        with pytest.raises(ProtocolError, match="next round is 1"):
            next(rig.client(0, number))
    rig.round(1)
    with pytest.raises(ProtocolError, match="made for 2 rounds"):
        next(rig.client(0, 2))


@each_scheme
def test_an_abort_ends_the_keys(name):
    rig = Rig(name)
    running = rig.client(0, 0)
    next(running)
    with pytest.raises(ProtocolError, match="unfinished"):
        next(rig.client(0, 0))
    running.close()
    for number in (0, 1):
        with pytest.raises(ProtocolError, match="set up again"):
            next(rig.client(0, number))
    assert all(isinstance(kept, int | None) for kept in vars(rig.states[0]).values())


def test_keys_cannot_be_copied_saved_or_forked():
    rig = Rig("dhsa")
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(ArgumentError, match="repeat its masks"):
            duplicate(rig.states[0])
    with pytest.raises(ProtocolError, match="parent process"):
        in_a_fork(lambda: next(rig.client(0, 0)).step)


def test_a_clients_own_key_does_not_open_its_upload(monkeypatch):
    rig, public = Rig("mkhe_v1"), []
    ring, own = rig.protocol.ring, rig.states[0]
    secret, blinded = own.secret, own.blinded
    spy(monkeypatch, Ring, "uniform", lambda _, seed, blocks: public.append(seed))
    (body,) = next(rig.client(0, 0)).bodies.values()
    a = ring.uniform(public[0], 1)

    def tail(key):  # where the message is zero
        left = ring.subtract_(unpack_words(body, a.numel()), ring.multiply(a, key))
        return centred_integers(ring, left.view(a.shape))[100:]

    assert min(map(abs, tail(secret))) > 2**100
    assert torch.tensor(tail(blinded)).double().std() == pytest.approx(3.2, rel=0.05)


@pytest.mark.parametrize("name", ["dhsa", "mkhe_v1", "mkhe_v2"])
def test_the_sum_that_the_server_holds_is_masked(name):
    answers = []

    def listen(envelope):
        if (envelope.step, envelope.receiver) == (INPUT, 0):
            answers.append(torch.frombuffer(bytearray(envelope.body), dtype=torch.uint8))
        return [(envelope, 0)]

    simulate(PROTOCOLS[name], torch.zeros(3, 20_000, dtype=torch.int64), interfere=listen)
    counts = torch.bincount(answers[0], minlength=256).double()
    assert counts.std() < 1.5 * counts.mean().sqrt()


def test_a_client_that_is_introduced_to_nobody_sends_nothing():
    def isolate(envelope):
        assert (envelope.step, envelope.sender) != (INPUT, 1)
        if (envelope.step, envelope.receiver) == (KEYS, 1):
            envelope = replace(envelope, body=pack_table({1: unpack_table(envelope.body, 3)[1]}))
        return [(envelope, 0)]

    with pytest.raises(ProtocolError, match="did not introduce every client"):
        simulate(PROTOCOLS["mkhe_v2"], torch.zeros(3, 1, dtype=torch.int64), interfere=isolate)
