"""The peak memory of a client and of a funnel."""

from collections.abc import Iterator

import torch

import falkor_torch as ft
from benchmarks.measure import Row, in_fresh_process, memory_row, peak_memory
from benchmarks.parties import Parties, from_a_stranger, resnet18


def run(quick: bool) -> Iterator[Row]:
    """Yield the rows."""
    for model in ("ResNet-18", "one transposed matrix"):
        used, upload = in_fresh_process(_client, model)
        yield memory_row(f"Client.mask memory, {model}, vs its upload", used, upload, 1 / 1.1)
    many = 100 if quick else 1000
    used, for_ten = (in_fresh_process(_funnel, clients) for clients in (many, 10))
    yield memory_row(f"Funnel memory, {many:,} x ResNet-18 vs 10", used, for_ten, 0.98)


def _client(model: str) -> tuple[int, int]:
    Parties({"warm": torch.zeros(2, 2).t()}, 1).upload()
    parties = Parties(resnet18() if model == "ResNet-18" else {"w": torch.rand(4000, 3000).t()}, 1)
    return peak_memory(lambda: parties.upload().to_buffers()), 8 * parties.job.words


def _funnel(clients: int) -> int:
    parties = Parties(resnet18(), 1)
    upload = parties.upload()

    def collect() -> None:
        funnel = ft.Funnel(parties.round)
        for _ in range(clients):
            funnel.add(from_a_stranger(upload))
        funnel.close()

    return peak_memory(collect)
