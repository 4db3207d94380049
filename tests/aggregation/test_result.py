from dataclasses import replace

import pytest

import falkor_torch as ft
from tests.aggregation.federation import Federation, sent


@pytest.fixture
def total(federation):
    return federation.total(federation.uploads())


def test_shares_may_come_in_any_order_and_are_left_alone(federation, total):
    shares = federation.shares(total)
    for order in (shares, reversed(shares)):
        assert ft.reconstruct(federation.job, total, order).mean["w"].tolist() == [0.5, 1, -2]


def test_any_flipped_bit_is_caught(federation, total):
    shares = federation.shares(total)
    for message in (total, shares[1]):
        for index in range(federation.job.words):
            for bit in (1, 2**31, -(2**63)):
                message.words[index] ^= bit
                with pytest.raises(ft.IntegrityError):
                    ft.reconstruct(federation.job, total, shares)
                message.words[index] ^= bit


def test_errors_that_cancel_in_a_plain_sum_are_caught(federation, total):
    total.words[0] += 1
    total.words[2] -= 1
    with pytest.raises(ft.IntegrityError):
        federation.open(total)


def test_a_cohort_that_does_not_match_the_sum_is_caught(federation):
    uploads = federation.uploads()
    with pytest.raises(ft.IntegrityError):
        federation.open(
            replace(federation.total(uploads), words=federation.total(uploads[1:]).words)
        )


def test_the_count_is_checked(federation, total):
    shares = federation.shares(total)
    total.words[-3:] += total.words.new_tensor([1, 1, federation.job.words - 2])
    with pytest.raises(ft.IntegrityError):
        ft.reconstruct(federation.job, total, shares)


def test_wrong_shares_are_named(federation, total):
    first, second = federation.shares(total)
    stale = federation.shares(federation.total(federation.uploads(1)))[1]
    for shares, cause in [
        ([first], r"these are from \[0\]"),
        ([first, sent(first)], r"these are from \[0, 0\]"),
        ([first, replace(second, server=2)], "servers 0 to 1"),
        ([first, stale], "server 1 is for another cohort"),
        ([first, replace(second, words=second.words[1:])], "shape"),
    ]:
        with pytest.raises(ft.ProtocolError, match=cause):
            ft.reconstruct(federation.job, total, shares)
    with pytest.raises(ft.ProtocolError, match="is for job"):
        ft.reconstruct(Federation(federation.template).job, total, [first, second])
