"""`mask_sum` and `derive_keys` on the CPU."""

import hashlib
from collections.abc import Iterator

import torch

import falkor_torch as ft
from benchmarks import openssl
from benchmarks.measure import Row, best_times, random_bytes, rate_row, time_row


def run(quick: bool) -> Iterator[Row]:
    """Yield the rows."""
    repeats = 5 if quick else 15
    yield from _beside_openssl(100, 186_657, repeats, target=2.4, bare_target=2)
    yield from _beside_openssl(1_000, 10_302, repeats, target=2.4, bare_target=2)
    yield from _beside_openssl(100_000, 128, repeats, target=3)
    yield from _beside_openssl(3, 20_000_000, repeats, target=2)
    yield from _beside_openssl(100_000, 10, repeats, target=None)
    for clients, n in ((1_000, 186_657), (10_000, 10_302), (500_000, 128)):
        yield _two_threads(clients, n, repeats)
    yield _derive_keys(50_000, repeats)


def _beside_openssl(
    clients: int, n: int, repeats: int, target: float | None, bare_target: float | None = None
) -> Iterator[Row]:
    inputs = random_bytes(clients, 32), random_bytes(clients, 16), n
    if not torch.equal(ft.mask_sum(*inputs), openssl.mask_sum(*inputs)):
        raise AssertionError("mask_sum differs from OpenSSL")
    ours, with_add, bare = best_times(
        lambda: ft.mask_sum(*inputs),
        lambda: openssl.mask_sum(*inputs),
        lambda: openssl.keystreams(*inputs),
        repeats=repeats,
    )
    name, size = f"mask_sum {clients:,} x {n:,} vs {openssl.version()}", 8 * clients * n
    yield rate_row(f"{name} and an add", size, ours, with_add, target)
    if bare_target is not None:
        yield rate_row(f"{name}, keystream alone", size, ours, bare, bare_target)


def _two_threads(clients: int, n: int, repeats: int) -> Row:
    keys, ivs = random_bytes(clients, 32), random_bytes(clients, 16)

    def with_threads(threads: int) -> None:
        torch.set_num_threads(threads)
        ft.mask_sum(keys, ivs, n)

    two, one = best_times(lambda: with_threads(2), lambda: with_threads(1), repeats=repeats)
    name = f"mask_sum {clients:,} x {n:,}, two threads vs one"
    return rate_row(name, 8 * clients * n, two, one, 1.8)


def _derive_keys(clients: int, repeats: int) -> Row:
    secrets, salts = random_bytes(clients, 48), random_bytes(clients, 48)
    pairs = [
        (a.tobytes(), b.tobytes()) for a, b in zip(secrets.numpy(), salts.numpy(), strict=True)
    ]
    ours, loop = best_times(
        lambda: ft.derive_keys(secrets, salts),
        lambda: [hashlib.pbkdf2_hmac("sha256", secret, salt, 1, 48) for secret, salt in pairs],
        repeats=repeats,
    )
    return time_row("derive_keys, a key, vs a hashlib loop", ours / clients, loop / clients, 8)
