"""A deployment on loopback, with a real process for each service. The tests use it too."""

import contextlib
import json
import multiprocessing
import os
import secrets
import socket
import sqlite3
import time
from collections.abc import Mapping
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

import falkor_torch as ft
from falkor_torch import cli
from falkor_torch.encoding import StateDict
from falkor_torch.services import Coordinator, RemoteClient
from falkor_torch.services.messages import Plan
from falkor_torch.storage import files

# Importing torch takes seconds, so one process does it for all.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["falkor_torch.cli", "falkor_torch.services.funnel"])

_ports_given: set[int] = set()


class Cluster:
    """Servers named `server-0` and so on, `root`, the funnels in `tree`, and any `dealer`."""

    def __init__(
        self,
        folder: Path,
        template: StateDict,
        clients: int,
        *,
        servers: int = 2,
        tree: Mapping[str, str] = {},
        funnel_fields: Mapping[str, object] = {},
        **job_options: Any,  # noqa: ANN401
    ) -> None:
        self.folder = folder
        self.servers = [f"server-{index}" for index in range(servers)]
        dealers = ["dealer"] if job_options.get("release") else []
        names = (*self.servers, "root", *tree, *dealers)
        self.identities = {name: ft.Identity.generate() for name in names}
        self.addresses = {name: f"127.0.0.1:{free_port()}" for name in self.identities}
        self.client_identities = [ft.Identity.generate() for _ in range(clients)]
        self.processes: dict[str, BaseProcess] = {}
        self.job = ft.Job(
            template,
            [self.identities[name].public for name in self.servers],
            coordinator=self.identities["root"].public,
            funnels=[self.identities[name].public for name in tree],
            dealer=self.identities["dealer"].public if dealers else None,
            **{"min_clients": 2, **job_options},
        )
        (folder / "job").write_bytes(self.job.to_bytes())
        addresses = [self.addresses[name] for name in self.servers]
        peers = {"servers": addresses, "dealer": self.addresses["dealer"]} if dealers else {}
        for name in dealers:
            self._configure(name)
        for name in self.servers:
            roster = "\n".join(each.id.hex() for each in self.client_identities)
            (folder / f"{name}.roster").write_text(roster)
            self._configure(name, roster=f"{name}.roster", **peers)
        self._configure("root", servers=addresses, **funnel_fields)
        for name, parent in tree.items():
            link = {"parent": self.addresses[parent], "parent_key": f"{parent}.pub"}
            self._configure(name, **link, **funnel_fields)
        self.coordinator = Coordinator(self.job, self.identities["root"], self.addresses["root"])

    def client(self, index: int) -> RemoteClient:
        """Return a new object for one of the clients on the rosters."""
        identity, spending = self.client_identities[index], self.folder / f"client-{index}.spent"
        return RemoteClient(self.job, identity, self.addresses["root"], spending=spending)

    def plan(self) -> Plan:
        """Return the root's latest round, as it is on the disk."""
        path = self.folder / "root.store" / "funnel.sqlite"
        with contextlib.closing(sqlite3.connect(path, timeout=60)) as database:
            return Plan.from_bytes(database.execute("SELECT json FROM plan").fetchone()[0])

    def start(self, *names: str) -> None:
        """Start services, and wait until they listen."""
        for name in names:
            self.processes[name] = start_service(self.folder / name)
        for name in names:
            wait_until_listening(self.addresses[name], self.processes[name])

    def kill(self, *names: str) -> None:
        """Stop services with SIGKILL."""
        for name in names:
            self.processes[name].kill()
            self.processes[name].join()

    def log(self, name: str) -> str:
        """Return all that a service has logged."""
        return (self.folder / f"{name}.log").read_text()

    def __enter__(self) -> Self:
        self.start(*self.identities)
        self.coordinator.wait_for(funnels=len(self.job.funnels), timeout=60)
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill(*self.processes)

    def _configure(self, name: str, **fields: object) -> None:
        identity = self.identities[name]
        files.write_whole(self.folder / f"{name}.key", identity.to_buffers())
        (self.folder / f"{name}.pub").write_bytes(identity.public.to_bytes())
        fields |= {"job": "job", "identity": f"{name}.key", "listen": self.addresses[name]}
        if name != "dealer":
            fields["store"] = f"{name}.store"
        lines = (f"{field} = {json.dumps(value)}\n" for field, value in fields.items())
        (self.folder / f"{name}.toml").write_text("".join(lines))


def free_port() -> int:
    """Return a port below those that outgoing connections take."""
    while True:
        port = 10_000 + secrets.randbelow(20_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            if port not in _ports_given:  # its service may not be listening yet
                _ports_given.add(port)
                return port


def wait_until_listening(address: str, process: BaseProcess) -> None:
    """Return once a process accepts connections."""
    host, port = address.split(":")
    while process.is_alive():
        with contextlib.suppress(ConnectionError), socket.create_connection((host, int(port))):
            return
        time.sleep(0.02)
    raise RuntimeError(f"the service at {address} stopped with the code {process.exitcode}")


def start_service(stem: Path) -> BaseProcess:
    """Run `falkor serve` on a TOML file, in the role that its name starts with, or as a funnel."""
    process = CONTEXT.Process(target=_serve, args=[stem], daemon=True)
    process.start()
    return process


def _serve(stem: Path) -> None:
    role = next((role for role in ("server", "dealer") if stem.name.startswith(role)), "funnel")
    with stem.with_suffix(".log").open("a") as log:
        os.dup2(log.fileno(), 2)
    cli.main(["serve", role, str(stem.with_suffix(".toml"))])
