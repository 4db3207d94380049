"""The secure generator beside torch's Mersenne Twister and torchcsprng, and `aes_ctr`."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import tinyaes
import torch

import falkor_torch as ft
from benchmarks import openssl
from benchmarks.measure import (
    Row,
    best_times,
    in_fresh_process,
    memory_row,
    peak_memory,
    random_bytes,
    rate_row,
    time_row,
)

TORCHCSPRNG_PYTHON = Path(__file__).parents[2] / ".venv/torchcsprng/bin/python"
TORCHCSPRNG_VALUES = 100_000
# As measured on an AMD EPYC (Zen 3), for where it is not installed.
TORCHCSPRNG_QUOTES = {
    "random_": "282 ns",
    "uniform_": "282 ns",
    "normal_": "604 ns",
    "randperm": "844 ns",
}

# An op's dtype, and its target for large tensors.
MAIN_OPS = {
    "random_": (torch.int64, 4),
    "uniform_": (torch.float32, 4),
    "normal_": (torch.float32, 2),
}
_SMALL, _SMALL_TARGET, _LARGE = 16, 0.5, 100_000
_VALUES_PER_TIMING = 50_000


def run(quick: bool) -> Iterator[Row]:
    """Yield the rows."""
    repeats, largest = (3, 10**7) if quick else (7, 10**8)
    for op, (dtype, target) in MAIN_OPS.items():
        for n in (_SMALL, 1000, _LARGE, largest):
            name = f"{op}, {n:,} x {str(dtype)[6:]}"
            goal = _SMALL_TARGET if n == _SMALL else target if n >= _LARGE else None
            yield _beside_torch(name, getattr(torch.zeros(n, dtype=dtype), op), n, repeats, goal)
    for n in (_LARGE, largest // 10):
        yield _beside_torch(f"randperm, {n:,}", partial(torch.randperm, n), n, repeats, 1)

    n, floats = _LARGE, torch.rand(_LARGE)
    strided, hundreds = torch.zeros(n, 2)[:, 0], torch.full((n,), 100.0)
    others: dict[str, Callable[..., object]] = {
        "random_(1000)": partial(floats.long().random_, 1000),
        "random_(10^12)": partial(floats.long().random_, 10**12),
        "uniform_, bfloat16": floats.bfloat16().uniform_,
        "uniform_, strided": strided.uniform_,
        "normal_, float64": floats.double().normal_,
        "normal_, bfloat16": floats.bfloat16().normal_,
        "normal_, strided": strided.normal_,
        "normal, tensors": partial(torch.normal, floats, floats),
        "log_normal_": floats.clone().log_normal_,
        "cauchy_": floats.clone().cauchy_,
        "exponential_": floats.clone().exponential_,
        "geometric_": partial(floats.clone().geometric_, 0.3),
        "bernoulli_(0.3)": partial(floats.clone().bernoulli_, 0.3),
        "bernoulli_(0.3), bool": partial(floats.bool().bernoulli_, 0.3),
        "bernoulli, a tensor": partial(torch.bernoulli, floats),
        "poisson, rates to 0.2": partial(torch.poisson, floats / 5),
        "poisson, rates to 30": partial(torch.poisson, floats * 30),
        "binomial": partial(torch.binomial, hundreds, floats),
        "_standard_gamma": partial(torch._standard_gamma, floats * 3),
        "_sample_dirichlet": partial(torch._sample_dirichlet, floats.view(-1, 10) * 3),
        "multinomial": partial(torch.multinomial, floats, n, True),
        "multinomial, rows": partial(torch.multinomial, floats.view(100, -1), 1),
        "multinomial, no replacement": partial(torch.multinomial, floats, n // 10),
        "rrelu": partial(torch.rrelu, floats - 0.5, training=True),
    }
    for name, call in others.items():
        yield _beside_torch(f"{name}, {n:,}", call, n, repeats, 1)

    output = 4 * largest
    used = in_fresh_process(_memory_of_randn, largest)
    yield memory_row(f"randn memory, {largest:,}, vs its output", used, output, 1 / 1.05)
    yield from _beside_torchcsprng(repeats)
    yield from _aes_ctr(repeats)


def _beside_torch(
    name: str, draw: Callable[..., object], n: int, repeats: int, target: float | None
) -> Row:
    calls = max(_VALUES_PER_TIMING // n, 1)

    def draw_with(generator: torch.Generator) -> None:
        for _ in range(calls):
            draw(generator=generator)

    generators = ft.secure_generator(), torch.Generator()
    ours, theirs = best_times(*(partial(draw_with, g) for g in generators), repeats=repeats)
    unit, count = ("a call", calls) if n == _SMALL else ("a value", calls * n)
    return time_row(f"{name}, {unit}, vs torch", ours / count, theirs / count, target)


def _memory_of_randn(n: int) -> int:
    generator = ft.secure_generator()
    torch.randn(1, generator=generator)
    return peak_memory(lambda: torch.randn(n, generator=generator))


def _beside_torchcsprng(repeats: int) -> Iterator[Row]:
    n, generator = TORCHCSPRNG_VALUES, ft.secure_generator()
    draws = {op: getattr(torch.zeros(n, dtype=dtype), op) for op, (dtype, _) in MAIN_OPS.items()}
    draws["randperm"] = partial(torch.randperm, n)
    theirs = {}
    if TORCHCSPRNG_PYTHON.exists():
        script = Path(__file__).parents[1] / "time_torchcsprng.py"
        theirs = json.loads(subprocess.check_output([TORCHCSPRNG_PYTHON, "-I", script, str(n)]))
    for op, draw in draws.items():
        (ours,) = best_times(partial(draw, generator=generator), repeats=repeats)
        row = time_row(
            f"{op}, {n:,}, a value, vs torchcsprng", ours / n, theirs.get(op, 0) / n, None
        )
        yield (
            row
            if theirs
            else row._replace(baseline=f"{TORCHCSPRNG_QUOTES[op]} (quoted)", ratio=None)
        )


def _aes_ctr(repeats: int) -> Iterator[Row]:
    key, iv = os.urandom(32), os.urandom(16)
    for size in (2**20, 2**28):
        data = random_bytes(size // 2**20, 2**20)
        out = data.clone()
        ours, theirs = best_times(
            partial(ft.aes_ctr, data, key, iv, out=out),
            partial(openssl.aes_ctr, data, key, iv, out),
            repeats=repeats * (10 if size == 2**20 else 1),
        )
        name = f"aes_ctr, AES-256, {size >> 20} MiB, vs {openssl.version()}"
        yield rate_row(name, size, ours, theirs, 1.5)

    buffer = bytearray(2**20)
    data = torch.frombuffer(buffer, dtype=torch.uint8)
    ours, theirs = best_times(
        lambda: ft.aes_ctr(data, key[:16], iv, out=data),
        lambda: tinyaes.AES(key[:16], iv).CTR_xcrypt_buffer_inplace(buffer),
        repeats=repeats,
    )
    yield rate_row("aes_ctr, AES-128, 1 MiB, vs tiny-AES-c", len(buffer), ours, theirs, None)
