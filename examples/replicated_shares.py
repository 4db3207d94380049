"""Multiply secret-shared matrices among three processes, as CryptGPU does.

A value is x0 + x1 + x2 mod 2^64, and party i holds x_i and x_(i+1). Each can compute a third of a
product alone, but must hide that with a share of zero before passing it on. Neighbours have a key
in common, so those shares cost no messages.

Here the keys cross loopback in the clear. Between machines, send them over an encrypted channel.
"""

import json
import os
import tempfile
from typing import TypeAlias

import click
import torch
import torch.distributed as dist
from torch import Tensor

import falkor_torch as ft

PARTIES = 3
Shares: TypeAlias = tuple[Tensor, Tensor]


def random_words(size: int, generator: torch.Generator) -> Tensor:
    """Return a matrix that is uniform mod 2^64."""
    return torch.empty(size, size, dtype=torch.int64).random_(-(2**63), None, generator=generator)


def pass_back(own: Tensor) -> Tensor:
    """Send a tensor to the party before this one, and return that of the party after."""
    rank, received = dist.get_rank(), torch.empty_like(own)
    sending = dist.isend(own, (rank - 1) % PARTIES)
    dist.recv(received, (rank + 1) % PARTIES)
    if sending is not None:
        sending.wait()
    return received


def total(part: Tensor) -> Tensor:
    """Reveal the sum of every party's part."""
    result = part.clone()
    dist.all_reduce(result)
    return result


class Party:
    """One party's two keyed generators, and the protocol that they make possible."""

    def __init__(self, size: int) -> None:
        key = torch.empty(32, dtype=torch.uint8).random_(generator=ft.secure_generator())
        self.with_previous = ft.secure_generator(key)
        self.with_next = ft.secure_generator(pass_back(key))
        self.size = size
        self.masks_used: list[int] = []  # a word of each, to show that none repeats

    def share(self, part: Tensor) -> Shares:
        """Turn parts that add up to a value into fresh replicated shares of it."""
        zero = random_words(self.size, self.with_previous) - random_words(self.size, self.with_next)
        self.masks_used.append(int(zero[0, 0]))
        return part + zero, pass_back(part + zero)

    def multiply(self, x: Shares, y: Shares) -> Shares:
        """Return shares of the matrix product."""
        return self.share(x[0] @ (y[0] + y[1]) + x[1] @ y[0])


def run_party(rank: int, rendezvous: str, size: int, as_json: bool) -> None:
    """Multiply three matrices, of which each party knows one."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=PARTIES)
    party, secret = Party(size), random_words(size, ft.secure_generator())
    parts = [secret * (owner == rank) for owner in range(PARTIES)]

    a, b, c = map(party.share, parts)
    product = total(party.multiply(party.multiply(a, b), c)[0])

    expected = total(parts[0]) @ total(parts[1]) @ total(parts[2])  # revealed only to check
    error = float((product - expected).double().abs().max())
    repeated = len(party.masks_used) - len(set(party.masks_used))
    if rank == 0:
        print(f"Multiplied three secret {size} x {size} matrices; the largest error is {error:g}")
        if as_json:
            print(json.dumps({"max_error": error, "masks_repeated": repeated}))
    dist.destroy_process_group()


@click.command(help=__doc__)
@click.option("--size", default=256, show_default=True, type=click.IntRange(1))
@click.option("--quick", is_flag=True, help="Small matrices.")
@click.option("--json", "as_json", is_flag=True, help="End with the figures as one line of JSON.")
def main(size: int, quick: bool, as_json: bool) -> None:
    """Start the three parties."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = f"{folder}/rendezvous", 16 if quick else size, as_json
        torch.multiprocessing.start_processes(run_party, arguments, PARTIES)  # type: ignore[attr-defined, no-untyped-call]


if __name__ == "__main__":
    main()
