"""Training as users do it: `state_dict`s, weights, and many rounds on one set-up."""

import re

import pytest
import torch
from torch import nn

from benchmarks import consortium
from falkor_torch import Identity, PublicIdentity
from falkor_torch.encoding.narrow import Digits
from falkor_torch.errors import ArgumentError, EncodingError, IntegrityError, ProtocolError
from falkor_torch.parties import run_together
from falkor_torch.schemes.homomorphic import Averaging, LocalConsortium
from tests.homomorphic.rig import each_scheme
from tests.test_programs import FASHION_MNIST
from tests.tools import ROOT, figures, unavailable

SMALL = {"w": torch.tensor([0.5, -0.25, 1.0])}


def terms(name="dhsa", template=SMALL, **changes):
    return Averaging(name, template, **{"clients": 3, "bound": 1, "max_weight": 10} | changes)


def mixed_state(seed):
    generator = torch.Generator().manual_seed(seed)
    state = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 5)).state_dict()
    state["double"] = torch.empty(7, dtype=torch.float64)
    state["complex"] = torch.empty(3, dtype=torch.complex64)
    state["empty"] = torch.empty(0, 2)
    state["large"] = torch.tensor([-(2**40), 2**40]) + 12 * seed
    for name, tensor in state.items():
        if tensor.is_floating_point() or tensor.is_complex():
            state[name] = torch.rand(tensor.shape, dtype=tensor.dtype, generator=generator) - 0.5
    state["double"][:2] = torch.tensor([1, -1])
    state["0.num_batches_tracked"] += 12 * seed
    return state


@each_scheme
def test_weighted_means_over_several_rounds(name):
    template = mixed_state(0)
    local = LocalConsortium(terms(name, template, rounds=3))
    for number, weights in enumerate([(10, 1, 1), (0, 2, 4), (10, 10, 10)]):
        states = [mixed_state(3 * number + i) for i in range(3)]
        result = local.aggregate(reversed(list(zip(range(3), states, weights, strict=True))))
        assert result.weight == sum(weights)
        assert list(result.mean) == list(template)
        assert result.mean._metadata == template._metadata
        limit = 1.5 * 3 * local.averaging.encoding.step / sum(weights)  # 1.5 for complex numbers
        for key, mean in result.mean.items():
            exact = sum(
                w * s[key].to(torch.complex128) for w, s in zip(weights, states, strict=True)
            )
            assert (mean.dtype, mean.shape) == (template[key].dtype, template[key].shape)
            assert ((mean.to(torch.complex128) - exact / sum(weights)).abs() < limit + 1e-7).all()


def test_fewer_bits_make_smaller_messages():
    averaging = terms(value_bits=16, clients=16, rounds=1)
    assert averaging.protocol.bits == 24
    mean = LocalConsortium(averaging).aggregate((i, SMALL, 7) for i in range(16)).mean
    assert torch.allclose(mean["w"], SMALL["w"], atol=2**-13)


@pytest.mark.parametrize(
    ("updates", "error", "message"),
    [
        ([(0, SMALL, 1), (2, SMALL, 1)], ProtocolError, "client 1 has no update"),
        ([(0, SMALL, 1), (0, SMALL, 1)], ArgumentError, "two updates"),
        ([(3, SMALL, 1)], ArgumentError, "a client must be"),
        ([SMALL], ArgumentError, "tuple"),
        ([(0, SMALL, 11)], EncodingError, "max_weight"),
        ([(0, {"w": SMALL["w"] * 2}, 1)], EncodingError, "'w' holds 2.0"),
        ([(0, {"w": SMALL["w"] * torch.nan}, 1)], EncodingError, "nan"),
        ([(0, {"module.w": SMALL["w"]}, 1)], EncodingError, "wrapper"),
        ([(i, SMALL, 0) for i in range(3)], ProtocolError, "weight of 0"),
    ],
)
def test_a_bad_round_is_refused_and_the_next_one_works(updates, error, message):
    local = LocalConsortium(terms(rounds=2))
    with pytest.raises(error, match=message):
        local.aggregate(updates)
    assert local.aggregate((i, SMALL, 1) for i in range(3)).weight == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "paillier"}, "one of dhsa"),
        ({"clients": 1}, "clients"),
        ({"clients": 30_000, "bound": 1000}, "too coarse"),
        ({"clients": 100_000}, "takes inputs up to"),
        ({"bound": 0}, "bound"),
        ({"rounds": 0}, "rounds"),
        ({"value_bits": 31}, "value_bits must be from 11 to 30"),
    ],
)
def test_impossible_terms_are_refused(changes, message):
    with pytest.raises(ArgumentError, match=message):
        terms(**changes)


def unsigned(public, sealing=None):
    sealing = sealing or public
    return PublicIdentity(public.signing_key, sealing.mlkem_key, sealing.x25519_key, None)


@each_scheme
def test_nothing_is_sealed_to_keys_that_were_swapped_under_a_true_id(name):
    identities = [Identity.generate() for _ in range(3)]
    true = [identity.public for identity in identities]
    directory = [*true[:2], unsigned(true[2], sealing=Identity.generate().public)]
    assert [entry.id for entry in directory] == [entry.id for entry in true]
    for identity in identities[:2]:
        for trust in ([], true):
            with pytest.raises(ArgumentError, match="list it in trust="):
                next(terms(name).join(identity, directory, trust=trust))


def test_unsigned_keys_from_their_owners_set_up():
    identities, averaging = [Identity.generate() for _ in range(3)], terms(rounds=1)
    directory = [unsigned(identity.public) for identity in identities]
    programs = [
        averaging.join(each, directory, trust=set(directory) - {each.public}) for each in identities
    ]
    participants = run_together(dict(enumerate([*programs, averaging.serve(0)])))
    programs = [participants[i].average(SMALL) for i in range(3)]
    assert run_together(dict(enumerate([*programs, averaging.serve_round(0)])))[0].weight == 3


def test_a_directory_lists_each_id_once():
    me, other = Identity.generate(), Identity.generate().public
    directory = [me.public, other, unsigned(other, sealing=me.public)]
    with pytest.raises(ArgumentError, match="3 different clients"):
        next(terms().join(me, directory, trust=directory))


@each_scheme
@pytest.mark.parametrize("changes", [{"bound": 4}, {"template": {"v": SMALL["w"]}}])
def test_clients_with_other_terms_cannot_set_up(name, changes):
    identities = [Identity.generate() for _ in range(3)]
    directory = [identity.public for identity in identities]
    views = [terms(name, rounds=1), terms(name, rounds=1, **changes), terms(name, rounds=1)]
    programs = [view.join(each, directory) for view, each in zip(views, identities, strict=True)]
    with pytest.raises(ProtocolError, match="same directory"):
        run_together(dict(enumerate([*programs, views[0].serve(0)])))


def test_a_directory_without_this_client_is_refused():
    directory = [Identity.generate().public for _ in range(3)]
    with pytest.raises(ArgumentError, match="this one among them"):
        next(terms().join(Identity.generate(), directory))


def test_a_vector_that_was_not_encoded_is_refused_and_spends_nothing():
    local = LocalConsortium(terms(rounds=1))
    encoded = local.averaging.encoding.encode(SMALL, 1)
    for bad in (encoded[1:], encoded.float(), encoded << 20):
        with pytest.raises(EncodingError, match="an input"):
            next(local._clients[0].add(bad))
    assert local.aggregate((i, SMALL, 1) for i in range(3)).weight == 3


@pytest.mark.parametrize("number", [-1, 64, 0.5])
def test_the_server_refuses_a_round_outside_the_run(number):
    with pytest.raises(ArgumentError, match="the round's number"):
        next(terms(rounds=64).serve_round(number))


def test_weights_far_below_max_weight_give_an_error_and_no_useless_mean():
    local = LocalConsortium(terms(max_weight=2**30, rounds=2))
    with pytest.raises(ProtocolError, match="nearer the job's max_weight"):
        local.aggregate((i, SMALL, 1) for i in range(3))
    mean = local.aggregate((i, SMALL, 2**20) for i in range(3)).mean
    assert torch.allclose(mean["w"], SMALL["w"], atol=1e-4)


def test_a_damaged_sum_is_not_decoded():
    encoding = terms().encoding
    total = 3 * encoding.encode(SMALL, 1)
    total[1] += 1
    with pytest.raises(IntegrityError):
        encoding.decode(total)


@pytest.mark.parametrize("bound", [255, 256, 2**21 - 2, 2**32, 2**60])
def test_the_sum_of_digits_is_the_sum_of_words(bound, rng):
    digits, words = Digits(bound), torch.from_numpy(rng.integers(-(2**63), 2**63, (4, 50)))
    split = torch.stack([digits.split(row) for row in words])
    assert 0 <= split.min() <= split.max() <= bound
    assert torch.equal(digits.join(split.sum(0)), words.sum(0))


def test_training_between_real_processes():
    *clients, _ = consortium.run("dhsa", 2, 300_000)
    assert [client.max_error < 1e-6 for client in clients] == [True, True]


def test_the_example_learns_as_plain_fedavg_does(tmp_path):
    if not FASHION_MNIST.exists():
        unavailable("Debian's dataset-fashion-mnist is not installed")
    plot = tmp_path / "accuracy.png"
    found = figures(
        "examples/one_server_fashion_mnist.py", "--quick", "--data", FASHION_MNIST, "--plot", plot
    )
    assert found["plain"]["accuracy"] > 0.3
    for name in ("dhsa", "mkhe_v2"):
        assert found[name]["accuracy"] == pytest.approx(found["plain"]["accuracy"], abs=0.03)
        assert 0 < found[name]["max_error"] < 1e-5
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_code_in_the_docs_runs():
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/lattice.md").read_text(), re.DOTALL)
    assert snippets
    exec("\n".join(snippets), {})
