"""The CUDA kernels beside one core of the same machine, and beside torch's own."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

import falkor_torch as ft
from benchmarks import bytewise_aes
from benchmarks.measure import Row, best_times, random_bytes, rate_row, time_row

PAPER_SHAPE = (254_555, 186_657)
SHAPES = (PAPER_SHAPE, (1_000, 10_302), (3, 100_000_000), (10, 11_699_136), (1_000_000, 10))
H100_BYTES_PER_SECOND = 540e9
_CPU_WORDS = 10**8  # the CPU gets fewer clients, and its time is scaled up


def run(quick: bool) -> Iterator[Row]:
    """Yield the rows."""
    repeats = 3 if quick else 7
    card = torch.cuda.get_device_name()
    for clients, n in SHAPES:
        gpu, cpu = _mask_sum(clients, n, repeats)
        name, size = f"mask_sum {clients:,} x {n:,}, {card}", 8 * clients * n
        yield rate_row(f"{name} vs a CPU core", size, gpu, cpu, None)
        if (clients, n) == PAPER_SHAPE and "H100" in card:
            yield rate_row(f"{name} vs the goal", size, gpu, size / H100_BYTES_PER_SECOND, 1)

    secrets = random_bytes(1_000_000, 48)
    on_gpu = secrets.cuda()
    gpu, cpu = best_times(
        waited_for(lambda: ft.derive_keys(on_gpu, on_gpu)),
        lambda: ft.derive_keys(secrets, secrets),
        repeats=repeats,
    )
    yield time_row(f"derive_keys x 1,000,000, {card} vs a CPU core", gpu, cpu, None)

    yield from _generators(card, repeats)

    if find_spec("cryptography") and find_spec("torchvision"):
        from benchmarks.parties import Parties, resnet18

        model = resnet18()
        on_card = Parties({name: tensor.cuda() for name, tensor in model.items()}, 1, "cuda")
        gpu, cpu = best_times(waited_for(on_card.upload), Parties(model, 1).upload, repeats=repeats)
        yield time_row(f"Client.mask, ResNet-18, {card} vs a CPU core", gpu, cpu, None)


def _generators(card: str, repeats: int) -> Iterator[Row]:
    n, secure, key = 10**8, ft.secure_generator(), os.urandom(32)
    draws = [("random_", torch.int64, 20), ("uniform_", torch.float32, 20)]
    for op, dtype, target in [*draws, ("normal_", torch.float32, None)]:
        out = torch.empty(n, dtype=dtype, device="cuda")
        ours, philox, bytewise = best_times(
            waited_for(partial(getattr(out, op), generator=secure)),
            waited_for(getattr(out, op)),
            waited_for(partial(bytewise_aes.fill, out, key)),
            repeats=repeats,
        )
        if ft.aes_ctr(out, key, bytes(16), out=out).view(torch.int32).any():
            raise AssertionError("the byte-wise kernel differs from aes_ctr")
        name = f"{op}, {n:,}, {card}"
        yield rate_row(f"{name} vs torch's Philox", out.nbytes, ours, philox, None)
        yield rate_row(f"{name} vs byte-wise AES", out.nbytes, ours, bytewise, target)

    data = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    ours, copy = best_times(
        waited_for(lambda: ft.aes_ctr(data, bytes(32), bytes(16), out=data)),
        waited_for(data.bitwise_not_),
        repeats=repeats,
    )
    yield rate_row(f"aes_ctr, 1 GiB, {card} vs a pass over its memory", len(data), ours, copy, None)


def waited_for(call: Callable[[], object]) -> Callable[[], None]:
    """Make a call that queues GPU work return only when that is done."""

    def call_and_wait() -> None:
        call()
        torch.cuda.synchronize()

    return call_and_wait


def _mask_sum(clients: int, n: int, repeats: int) -> tuple[float, float]:
    inputs: list[Tensor] = [random_bytes(clients, 32), random_bytes(clients, 16)]
    keys, ivs = (rows.cuda() for rows in inputs)
    few = min(clients, max(_CPU_WORDS // n, 1))
    few_keys, few_ivs = (rows[:few] for rows in inputs)
    gpu, cpu = best_times(
        waited_for(lambda: ft.mask_sum(keys, ivs, n)),
        lambda: ft.mask_sum(few_keys, few_ivs, n),
        repeats=repeats,
    )
    return gpu, cpu * clients / few
