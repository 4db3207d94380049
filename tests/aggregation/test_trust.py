"""A job's maker cannot put its own sealing keys under a server's id."""

import hashlib
from dataclasses import replace

import pytest

import falkor_torch as ft
from falkor_torch.cli.keys import describe
from tests.aggregation.federation import sent, vector

TRUE = [ft.Identity.generate().public for _ in range(2)]
MAKERS = ft.Identity.generate().public


def job_of(*servers):
    return sent(ft.Job(vector(1), servers, min_clients=2))


def unsigned(key):
    return sent(replace(key, signature=None))


@pytest.mark.parametrize("part", ["mlkem_key", "x25519_key"])
def test_a_signed_key_with_a_swapped_part_does_not_decode(part):
    for message in (TRUE[0], job_of(*TRUE)):
        key = TRUE[0].to_bytes()
        forged = key[:-32].replace(getattr(TRUE[0], part), getattr(MAKERS, part))
        data = message.to_bytes().replace(key, forged + hashlib.sha256(forged).digest())[:-32]
        with pytest.raises(ft.ProtocolError, match="swapped"):
            type(message).from_bytes(data + hashlib.sha256(data).digest())


@pytest.mark.parametrize("part", ["mlkem_key", "x25519_key"])
def test_the_old_format_is_no_way_round(part):
    forged = replace(TRUE[0], signature=None, **{part: getattr(MAKERS, part)})
    job = job_of(forged, TRUE[1])
    assert TRUE[0].id.hex() not in describe(job) + repr(job.servers)
    assert forged.label != unsigned(TRUE[0]).label
    for trust in (None, TRUE, [unsigned(key) for key in TRUE]):
        with pytest.raises(ft.ArgumentError, match="trust="):
            ft.Client(job, trust=trust)


def test_old_keys_work_once_each_is_vouched_for():
    job = job_of(*map(unsigned, TRUE))
    for trust in (TRUE, map(unsigned, TRUE)):
        assert len(ft.Client(job, trust=trust).enrolments()) == 2
    with pytest.raises(ft.ArgumentError, match="version 1"):
        ft.Client(job, trust=TRUE[:1])


def test_a_job_must_have_a_trusted_server():
    job = job_of(*TRUE)
    assert ft.Client(job, trust=[MAKERS, TRUE[1]]).job == job
    for trust, cause in [([MAKERS], "none of"), ([], "none of"), (TRUE[0], "must be a list")]:
        with pytest.raises(ft.ArgumentError, match=cause):
            ft.Client(job, trust=trust)
