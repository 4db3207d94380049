"""The CUDA kernels beside other GPU kernels, and beside one core of the same machine."""

import os
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import torch

import falkor_torch as ft
from benchmarks.gpu_baselines import (
    BYTEWISE,
    PAPER,
    PAPER_TUNED,
    Baseline,
    fill_bytewise,
    waited_for,
)
from benchmarks.measure import Row, best_times, random_bytes, rate_row, time_row
from benchmarks.scaling import Timing, on_fewer_clients

PAPER_SHAPE = (254_555, 186_657)

# For each shape, as clients and words, its GPU baselines and their targets.
SHAPES: dict[tuple[int, int], dict[Baseline, float | None]] = {
    PAPER_SHAPE: {PAPER: 2, PAPER_TUNED: None, BYTEWISE: 25},
    (1_000, 10_302): {PAPER: 20, PAPER_TUNED: None, BYTEWISE: None},
    (1_000_000, 10): {PAPER: None, PAPER_TUNED: None, BYTEWISE: None},
    (3, 100_000_000): {},
    (10, 11_699_136): {},
}
H100_BYTES_PER_SECOND = 540e9
_CPU_WORDS = 10**8
_SECRETS = 1_000_000
_DRAWS = 10**8
_CIPHER_BYTES = 2**30
_BASELINE_REPEATS = 3  # a call takes seconds


def run(quick: bool) -> Iterator[Row]:
    """Yield the rows."""
    repeats = 3 if quick else 7
    card = torch.cuda.get_device_name()
    for clients, n in SHAPES:
        yield from _mask_sum(clients, n, card, repeats)

    secrets = random_bytes(_SECRETS, 48)
    on_gpu = secrets.cuda()
    gpu, cpu = best_times(
        waited_for(lambda: ft.derive_keys(on_gpu, on_gpu)),
        lambda: ft.derive_keys(secrets, secrets),
        repeats=repeats,
    )
    yield time_row(f"derive_keys x {_SECRETS:,}, {card} vs a CPU core", gpu, cpu, None)

    yield from _generators(card, repeats)

    if find_spec("cryptography") and find_spec("torchvision"):
        from benchmarks.parties import Parties, resnet18

        model = resnet18()
        on_card = Parties({name: tensor.cuda() for name, tensor in model.items()}, 1, "cuda")
        gpu, cpu = best_times(waited_for(on_card.upload), Parties(model, 1).upload, repeats=repeats)
        yield time_row(f"Client.mask, ResNet-18, {card} vs a CPU core", gpu, cpu, None)


def _mask_sum(clients: int, n: int, card: str, repeats: int) -> Iterator[Row]:
    on_cpu = random_bytes(clients, 32), random_bytes(clients, 16)
    keys, ivs = (rows.cuda() for rows in on_cpu)
    (ours,) = best_times(waited_for(lambda: ft.mask_sum(keys, ivs, n)), repeats=repeats)
    size = 8 * clients * n

    def versus(baseline: str, timing: Timing, cut: str, target: float | None) -> Row:
        part = (
            f", timed on {100 * timing.fraction:.2g}% of the {cut}" if timing.fraction < 1 else ""
        )
        name = f"mask_sum {clients:,} x {n:,}, {card} vs {baseline}{part}"
        return rate_row(name, size, ours, timing.seconds, target)

    for baseline, target in SHAPES[clients, n].items():
        yield versus(baseline.name, baseline.time(keys, ivs, n, _BASELINE_REPEATS), "words", target)
    if (clients, n) == PAPER_SHAPE and "H100" in card:
        yield versus("the goal", Timing(size / H100_BYTES_PER_SECOND, 1), "", 1)
    (core,) = on_fewer_clients([ft.mask_sum], *on_cpu, n, most_words=_CPU_WORDS, repeats=repeats)
    yield versus("a CPU core", core, "clients", None)


def _generators(card: str, repeats: int) -> Iterator[Row]:
    n, secure, key = _DRAWS, ft.secure_generator(), os.urandom(32)
    draws = [("random_", torch.int64, 20), ("uniform_", torch.float32, 20)]
    for op, dtype, target in [*draws, ("normal_", torch.float32, None)]:
        out = torch.empty(n, dtype=dtype, device="cuda")
        fill_bytewise(out, key)
        if ft.aes_ctr(out, key, bytes(16), out=out).view(torch.int32).any():
            raise AssertionError(f"{BYTEWISE.name} differs from aes_ctr")
        ours, philox, bytewise = best_times(
            waited_for(partial(getattr(out, op), generator=secure)),
            waited_for(getattr(out, op)),
            waited_for(partial(fill_bytewise, out, key)),
            repeats=repeats,
        )
        name = f"{op}, {n:,}, {card}"
        yield rate_row(f"{name} vs torch's Philox", out.nbytes, ours, philox, None)
        yield rate_row(f"{name} vs {BYTEWISE.name}", out.nbytes, ours, bytewise, target)

    data = torch.empty(_CIPHER_BYTES, dtype=torch.uint8, device="cuda")
    ours, copy = best_times(
        waited_for(lambda: ft.aes_ctr(data, bytes(32), bytes(16), out=data)),
        waited_for(data.bitwise_not_),
        repeats=repeats,
    )
    yield rate_row(f"aes_ctr, 1 GiB, {card} vs a pass over its memory", len(data), ours, copy, None)
