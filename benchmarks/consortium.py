"""One round of a homomorphic scheme over TLS, with a process for each party."""

import multiprocessing
import resource
import secrets
import socket
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import falkor_torch as ft
from benchmarks.measure import peak_memory
from falkor_torch.network import Peer, run_over_tls
from falkor_torch.parties import Program
from falkor_torch.schemes.homomorphic import Averaging


class Usage(NamedTuple):
    """A party's time with its set-up, and its whole process's memory, torch and model included."""

    cpu_seconds: float
    peak_bytes: int
    max_error: float


def run(scheme: str, clients: int, values: int) -> list[Usage]:
    """Return what each client used, and then what the server did."""
    identities = [ft.Identity.generate() for _ in range(clients + 1)]
    context = multiprocessing.get_context("spawn")
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        ProcessPoolExecutor(len(identities), context) as pool,
    ):
        party = partial(_party, scheme, values, identities, listener, secrets.token_bytes())
        return list(pool.map(party, range(len(identities))))


def _party(
    scheme: str,
    values: int,
    identities: list[ft.Identity],
    listener: socket.socket,
    session: bytes,
    me: int,
) -> Usage:
    torch.set_num_threads(1)
    *directory, server = (identity.public for identity in identities)
    clients = len(directory)
    torch.manual_seed(0)  # every client has the same model, which is then the mean
    model = {"weights": torch.rand(values, device="cpu" if me < clients else "meta")}
    means = []
    averaging = Averaging(scheme, model, clients=clients, bound=1, max_weight=1, rounds=1)

    def client() -> Program[None]:
        participant = yield from averaging.join(identities[me], directory)
        means.append((yield from participant.average(model)).mean["weights"])

    link = partial(run_over_tls, me=me, identity=identities[me], session=session, timeout=600)
    if me < clients:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        work = partial(link, client(), peers={clients: Peer(server, address)})
    else:
        peers = dict(enumerate(map(Peer, directory)))
        work = partial(link, averaging.serve(), peers=peers, listen=listener)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    start = time.process_time()
    rise = peak_memory(work)
    seconds = time.process_time() - start
    error = max((float((mean - model["weights"]).abs().max()) for mean in means), default=0.0)
    return Usage(seconds, resident + rise, error)
