"""Sums at the edges of what the parameters allow."""

from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np
import pytest
import torch

from falkor_torch.errors import ArgumentError, EncodingError, ProtocolError
from falkor_torch.lattice import PRIME
from falkor_torch.parties import Send
from falkor_torch.schemes import Setting
from falkor_torch.schemes.homomorphic import PROTOCOLS, dhsa, scheme
from falkor_torch.schemes.homomorphic.forms import Polynomials
from falkor_torch.simulator import simulate
from tests.homomorphic.rig import Rig, each_scheme, extreme_inputs
from tests.lattice.integers import flint_product

SECURE_BITS = {8192: 214, 16384: 430}


def check_rounds(rig):
    for number in range(rig.protocol.setting.rounds):
        *totals, at_server = rig.round(number).values()
        assert at_server is None
        assert all(torch.equal(total.sum, rig.inputs.sum(0)) for total in totals)


@each_scheme
@pytest.mark.parametrize(("clients", "bound"), [(2, 1), (4, 2**15), (5, 2**30), (17, None)])
def test_every_client_gets_the_exact_sum(name, clients, bound):
    rig = Rig(name, clients, 8190, rounds=1, input_bound=bound)
    assert rig.protocol.input_bound >= (bound or 2**20)
    check_rounds(rig)


@pytest.mark.parametrize("name", ["mkhe_v1", "mkhe_v2", "threshold_bfv"])
def test_wide_values(name):
    check_rounds(Rig(name, rounds=1, input_bound=2**58))


@each_scheme
def test_a_vector_of_many_slices(name, monkeypatch):
    monkeypatch.setattr(PROTOCOLS[name], "slice_length", 100)
    check_rounds(Rig(name, 2, 1801, rounds=1))


def test_a_vector_just_past_a_real_slice():
    check_rounds(Rig("dhsa", 2, scheme.Scheme.longest_frame, rounds=1))


def test_dhsa_agrees_on_new_seeds_when_a_batch_runs_out():
    check_rounds(Rig("dhsa", rounds=12, batch_rounds=5))


@pytest.mark.parametrize("clients", [10, 64, 256])
def test_dhsas_server_holds_no_more_for_more_clients(clients):
    rig, length = Rig("dhsa", 2, rounds=1), 5 * 10**6
    protocol = dhsa.Dhsa(Setting(clients, length, rounds=1000))
    me = rig.members[0].in_round(0, rig.states[0])
    program = protocol.client(me, torch.zeros(length, dtype=torch.int64))
    unanswered = takewhile(lambda request: isinstance(request, Send), program)
    assert clients * sum(len(sent.bodies[2]) for sent in unanswered) < 170e6

    ring = protocol.bfv.ring
    seeds = Polynomials(ring, 2 * ring.blocks(protocol.batch_rounds * dhsa.SEED_RING.degree))
    assert clients * seeds.bytes < 170e6


def test_dhsas_generator_rounds_coefficients_down_and_errs_by_less_than_its_seeds():
    ring, public = dhsa.SEED_RING, bytes(32)
    seeds = ring.uniform(bytes([1]) * 32, 7)
    one = ring.transform_(ring.lift(torch.tensor([1])))
    a, s = (ring.multiply(x, one).flatten().tolist() for x in (ring.uniform(public, 1), seeds[0]))
    expected = [(x % PRIME << 32) // PRIME for x in flint_product(ring, a, s)]
    assert dhsa.generate(public, seeds[0], 2048, 32).tolist() == expected

    summed = ring.zeros(1)
    for seed in seeds:
        ring.add_(summed, seed)
    masks = [dhsa.generate(public, seed, 50_000, 32) for seed in (*seeds, summed)]
    shortfall = (masks[-1] - sum(masks[:-1])) % 2**32
    assert shortfall.unique().tolist() == list(range(7))


@pytest.mark.parametrize("clients", [10, 256])
def test_dhsa_sends_at_most_one_and_a_half_float32_models(clients):
    protocol = dhsa.Dhsa(Setting(clients, 10**6))
    report = simulate(dhsa.Dhsa, torch.zeros(2, 1, dtype=torch.int64))
    sent = sum(protocol.frame_sizes) * protocol.bits // 8 + report.setup.client_bytes_sent
    assert sent <= 1.5 * 4 * 10**6


@each_scheme
@pytest.mark.parametrize("clients", [2, 10, 16, 64, 1000, 30_000])
@pytest.mark.parametrize(
    ("length", "rounds"), [(1, 1), (10**5, 10), (10**5, 1000), (2**20, 16), (2**28, 10**6)]
)
def test_parameters_stay_within_the_guidelines(name, clients, length, rounds):
    protocol = PROTOCOLS[name](Setting(np.int64(clients), length, rounds=np.int64(rounds)))
    ring = protocol.ring if name.startswith("mkhe") else protocol.bfv.ring
    assert ring.modulus < 2 ** SECURE_BITS[ring.degree]
    if name.startswith("mkhe"):  # the report's bound, for κ = 128
        blocks = sum(ring.blocks(size) for size in protocol.frame_sizes)
        needed = 4 * ring.degree**2 * rounds * blocks * clients**2 * 19**2
        assert ring.modulus >= needed << (protocol.sum_bits + 128)
        assert 2**protocol.share_bits > (clients + 1) << protocol.sum_bits


@each_scheme
def test_a_request_that_cannot_be_met_is_refused(name):
    with pytest.raises(ArgumentError, match="takes inputs up to"):
        PROTOCOLS[name](Setting(10, 1), input_bound=2**60)
    with pytest.raises(ArgumentError, match="active_server"):
        PROTOCOLS[name](Setting(10, 1, active_server=True))


def test_a_refused_input_spends_nothing():
    rig = Rig("dhsa", rounds=1)
    good = rig.inputs
    for bad, message in ((good + 1, "overflow"), (good.int(), "int64"), (good[:, 1:], "int64")):
        rig.inputs = bad
        with pytest.raises(EncodingError, match=message):
            next(rig.client(0, 0))
    rig.inputs = good
    check_rounds(rig)


@each_scheme
def test_a_flipped_bit_in_any_message_gives_the_sum_or_an_abort(name, rng):
    inputs = extreme_inputs(PROTOCOLS[name](Setting(2, 8170)))
    count, aborts = 0, []

    def flip(target, envelope):
        nonlocal count
        count += 1
        body = bytearray(envelope.body)
        if count == target:
            body[rng.integers(len(body))] ^= 1 << int(rng.integers(8))
        return [(replace(envelope, body=body), 0)]

    simulate(PROTOCOLS[name], inputs, interfere=partial(flip, 0))
    for target in range(1, count + 1):
        count = 0
        try:
            report = simulate(PROTOCOLS[name], inputs, interfere=partial(flip, target))
        except ProtocolError as error:
            aborts.append(str(error))
        else:
            assert torch.equal(report.sum, inputs.sum(0))
    assert any("failed its check" in abort for abort in aborts)
