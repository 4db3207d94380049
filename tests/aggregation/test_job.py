import pickle
from dataclasses import replace

import pytest
import torch

import falkor_torch as ft
from tests.aggregation.federation import sent, vector

A, B, C = (ft.Identity.generate().public for _ in range(3))


def job(template=None, servers=(A, B), **options):
    return ft.Job(template or vector(1), servers, **{"min_clients": 2, **options})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"servers": [A]}, "number of servers must be from 2"),
        ({"servers": [A, B, sent(A)]}, "repeats a key"),
        ({"servers": [A, replace(A, signing_key=B.signing_key, signature=None)]}, "repeats a key"),
        ({"servers": 3}, "list of public identities"),
        ({"servers": [A, ft.Identity.generate()]}, "identity.public"),
        ({"min_clients": 1}, "min_clients must be from 2"),
        ({"min_clients": 2.5}, "min_clients must be an integer"),
        ({"min_clients": 5, "max_clients": 4}, "max_clients must be from 5"),
        ({"encoding": 24}, "encoding must be of type Encoding"),
        ({"dealer": "me"}, "dealer must be of type PublicIdentity"),
    ],
)
def test_bad_jobs(options, cause):
    with pytest.raises(ft.ArgumentError, match=cause):
        job(**options)


@pytest.mark.parametrize("bits", [-1, 61, 0.5, float("nan"), None])
def test_bad_encodings(bits):
    with pytest.raises(ft.ArgumentError, match="fraction_bits"):
        ft.Encoding(bits)


@pytest.mark.parametrize(
    "arguments", [(-1,), (2**63,), (1.0,), ("1",), (1, "text"), (1, bytes(2**16 + 1))]
)
def test_bad_rounds(arguments):
    with pytest.raises(ft.ArgumentError, match=r"round number|context"):
        job().round(*arguments)


def test_every_field_survives_the_wire():
    template = {"é 名": torch.empty(2, 0, 3, dtype=torch.bfloat16, device="meta")}
    original = job(template, max_clients=7, encoding=ft.Encoding(9), coordinator=C, funnels=[C, A])
    for copy in (sent(original), pickle.loads(pickle.dumps(original))):
        assert copy == original
        fields = {
            name: each for name, each in vars(original).items() if name not in {"codec", "output"}
        }
    assert vars(copy).items() >= fields.items()


def test_equal_settings_make_different_jobs_and_rounds():
    first, second = job(), job()
    rounds = [first.round(0), first.round(1), first.round(0, b"\0"), second.round(0)]
    assert len({round_.digest for round_ in rounds}) == 4
    assert first.round(0) == sent(first).round(0)


def test_a_job_cannot_change():
    with pytest.raises(AttributeError, match="cannot change"):
        job().min_clients = 1
