"""Deploy Falkor on this machine, with the same commands and files as on many.

Three servers, a root with two leaves, and the clients are each a process. They fit a linear model,
and one client is killed on the way. Every round's mean is compared with the plain one.

With --privacy, clients clip their changes and each server adds noise. With --lose-store, a server's
store is deleted between two rounds.
"""

import json
import multiprocessing
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import click
import safetensors.torch
import torch
from torch import Tensor

from falkor_torch.encoding import StateDict
from falkor_torch.services import Coordinator, RemoteClient

FALKOR = [sys.executable, "-m", "falkor_torch"]
SERVERS = ["server-0", "server-1", "server-2"]
LEAVES = ["leaf-0", "leaf-1"]
FEATURES = 20
CLIP_NORM, NOISE_MULTIPLIER = 1.0, 0.02  # too little noise to protect so few, but it shows the way
TRUTH = torch.linspace(-1, 1, FEATURES)


def private_data(client: int) -> tuple[Tensor, Tensor]:
    """Return a client's rows and targets. Each has a different number."""
    generator = torch.Generator().manual_seed(client)
    rows = torch.randn(100 * (client + 1), FEATURES, generator=generator)
    return rows, rows @ TRUTH + 0.1 * torch.randn(len(rows), generator=generator)


def train(state: StateDict, client: int) -> tuple[dict[str, Tensor], int]:
    """Return a client's model after some local steps, and its number of rows."""
    rows, targets = private_data(client)
    weight = state["weight"]
    for _ in range(5):
        weight = weight - 0.2 * rows.T @ (rows @ weight - targets) / len(rows)
    return {"weight": weight}, len(rows)


def run_client(folder: Path, root: str, index: int) -> None:
    """All that a client has to do."""
    trust = [folder / f"{name}.pub" for name in SERVERS]
    client = RemoteClient(folder / "job", folder / f"client-{index}.key", root, trust=trust)
    client.take_part(lambda round_: train(round_.model, index))


def plain_mean(state: StateDict, clients: Iterable[int], privacy: bool) -> Tensor:
    """Return what a round should give, but for any noise."""
    start, plain = state["weight"].double(), [train(state, index) for index in clients]
    changes = torch.stack([update["weight"] - start for update, _ in plain])
    if privacy:  # each client counts once
        return start + changes.renorm(2, 0, CLIP_NORM).mean(0)
    weights = torch.tensor([rows for _, rows in plain], dtype=torch.float64)
    return start + weights @ changes / weights.sum()


def set_up(folder: Path, model: dict[str, Tensor], clients: int, *terms: str) -> str:
    """Write the keys, the job, the roster and the configs. Return the root's address."""

    def falkor(*arguments: str) -> str:
        return subprocess.check_output([*FALKOR, *arguments], cwd=folder, text=True)

    services, members = [*SERVERS, "root", *LEAVES], [f"client-{i}" for i in range(clients)]
    falkor("keygen", *services)
    (folder / "roster.txt").write_text(falkor("keygen", *members))
    safetensors.torch.save_file(model, folder / "model.safetensors")
    falkor(
        *("job", "new", "job", "--model=model.safetensors", "--min-clients=3"),
        *(f"--server={name}.pub" for name in SERVERS),
        *(f"--funnel={name}.pub" for name in LEAVES),
        "--coordinator=root.pub",
        *terms,
    )
    with ExitStack() as stack:
        free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in services]
        addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in free]
    root = addresses[len(SERVERS)]
    own_lines = {
        **dict.fromkeys(SERVERS, 'roster = "roster.txt"'),
        **dict.fromkeys(LEAVES, f'parent = "{root}"'),
        "root": f"servers = {addresses[: len(SERVERS)]}",
    }
    for name, address in zip(services, addresses, strict=True):
        (folder / f"{name}.toml").write_text(
            f'job = "job"\nidentity = "{name}.key"\nlisten = "{address}"\n'
            f'store = "{name}.store"\n{own_lines[name]}\n'
        )
    return root


def start(stack: ExitStack, folder: Path, name: str) -> subprocess.Popen[bytes]:
    """Start a service, which gets SIGTERM when the stack is closed."""
    role = "server" if name in SERVERS else "funnel"
    process = stack.enter_context(
        subprocess.Popen([*FALKOR, "serve", role, f"{name}.toml"], cwd=folder)
    )
    stack.callback(process.terminate)
    return process


@click.command()
@click.option("--quick", is_flag=True, help="Fewer clients and rounds.")
@click.option("--privacy", is_flag=True, help="Clip each change, and add noise.")
@click.option("--lose-store", is_flag=True, help="Delete a server's store before the last round.")
@click.option("--json", "as_json", is_flag=True, help="End with the figures as one line of JSON.")
def main(quick: bool, privacy: bool, lose_store: bool, as_json: bool) -> None:
    """Train through real services on loopback."""
    clients, rounds = (4, 3) if quick else (6, 5)
    model, max_error = {"weight": torch.zeros(FEATURES)}, 0.0
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        click.echo("Making keys and the job", err=True)
        terms = f"--privacy {CLIP_NORM} {NOISE_MULTIPLIER} --rounds {rounds} --updates models"
        root = set_up(folder, model, clients, *(terms.split() if privacy else ()))
        services = {name: start(stack, folder, name) for name in [*SERVERS, "root", *LEAVES]}
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["falkor_torch.services"])
        alive = {
            index: context.Process(target=run_client, args=(folder, root, index), daemon=True)
            for index in range(clients)
        }
        for process in alive.values():
            process.start()

        coordinator = Coordinator(folder / "job", folder / "root.key", root)
        coordinator.wait_for(clients=clients, funnels=len(LEAVES), timeout=600)
        for number in range(rounds):
            if number == 1:
                click.echo("Killing client 0", err=True)
                alive.pop(0).kill()
            if lose_store and number == rounds - 1:
                click.echo("Killing server 0, and deleting its store", err=True)
                services["server-0"].kill()
                services["server-0"].wait()
                (folder / "server-0.store").unlink()
                start(stack, folder, "server-0")
            result = coordinator.run_round(model, deadline=600, count=len(alive))
            expected, model = plain_mean(model, alive, privacy), result.mean
            max_error = max(max_error, float((model["weight"] - expected).abs().max()))
            click.echo(f"Round {number}: {result.clients} clients", err=True)
        coordinator.finish()
        for process in alive.values():
            process.join()

    distance = float((model["weight"] - TRUTH).norm())
    print(f"Largest difference from the plain mean{', by noise' * privacy}: {max_error:.1e}")
    print(f"Distance from the true weights: {distance:.3f}")
    if as_json:
        print(json.dumps({"max_error": max_error, "distance": distance, "clients": result.clients}))


if __name__ == "__main__":
    main()
