"""Runs this app with and without Falkor, on a SuperLink and SuperNodes on loopback.

The plain app is a copy without the lines that name Falkor. In both, one client drops out of the
last round.
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import click
import torch
from blobs.task import accuracy, load_data, new_model

import falkor_torch as ft

APP = Path(__file__).resolve().parent
HOST = "127.0.0.1"


class Deployment:
    """Flower's own programs, with all their files in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: list[subprocess.Popen[bytes]] = []
        self.port = free_port()
        self.environment = os.environ | {
            "PATH": f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}",
            "FLWR_HOME": str(folder),
            "FALKOR_RUNTIME_DIR": str(folder),  # for the helpers' tickets
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "NO_PROXY": HOST,
        }
        (folder / "config.toml").write_text(
            f'[superlink]\ndefault = "here"\n'
            f'[superlink.here]\naddress = "{HOST}:{self.port}"\ninsecure = true\n'
        )

    def start_link(self) -> None:
        """Start the SuperLink, and wait until it listens."""
        self._start(
            "link", "flower-superlink", self.port, "--disable-runtime-dependency-installation"
        )
        while self.processes[0].poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex((HOST, self.port)) == 0:
                    return
            time.sleep(0.1)
        raise click.ClickException((self.folder / "link.log").read_text())

    def start_node(self, name: str, config: dict[str, object]) -> None:
        """Start a SuperNode."""
        options = "--superlink", f"{HOST}:{self.port}", "--node-config", self._toml(name, config)
        self._start(name, "flower-supernode", free_port(), *options)

    def run(self, app: Path, config: dict[str, object]) -> dict[str, Any]:
        """Run an app to its end, and return what it saved."""
        output = self.folder / f"{app.name}.pt"
        settings = self._toml(app.name, {**config, "output": str(output)})
        command = ["flwr", "run", str(app), "--stream", "--run-config", settings]
        subprocess.run(command, env=self.environment, stdout=sys.stderr, timeout=900, check=False)
        if not output.exists():
            raise click.ClickException("the run saved no model; see its log above")
        return dict(torch.load(output, weights_only=True))

    def close(self) -> None:
        """Stop the nodes, and then the link that they take their leave of."""
        for group in (self.processes[1:], self.processes[:1]):
            for process in group:
                process.terminate()
            for process in group:
                try:
                    process.wait(15)
                except subprocess.TimeoutExpired:
                    process.kill()

    def _start(self, name: str, program: str, port: int, *options: str) -> None:
        command = [program, "--insecure", "--host", HOST, "--port", str(port), *options]
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)
        self.processes.append(process)

    def _toml(self, name: str, config: dict[str, object]) -> str:
        path = self.folder / f"{name}.toml"
        path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in config.items()))
        return str(path)


def free_port() -> int:
    """Ask the system for one."""
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def keygen(stem: Path) -> str:
    """Do what `falkor keygen` does, and return the id."""
    identity = ft.Identity.generate()
    stem.with_suffix(".key").touch(mode=0o600)
    stem.with_suffix(".key").write_bytes(identity.to_bytes())
    stem.with_suffix(".pub").write_bytes(identity.public.to_bytes())
    return identity.id.hex()


def copy_without_falkor(destination: Path) -> Path:
    """Make the plain app."""
    shutil.copytree(APP, destination, ignore=shutil.ignore_patterns("__pycache__", "compare.py"))
    for path in destination.glob("blobs/*_app.py"):
        source = path.read_text().replace("mods=[falkor_mod]", "")
        path.write_text(re.sub(r".*(falkor_mod|FalkorStrategy).*\n", "", source))
    return destination


def run_both(folder: Path, rounds: int, clients: int, helpers: int) -> list[dict[str, Any]]:
    """Return what the plain run and the secure one saved."""
    stems = [folder / f"helper-{index}" for index in range(helpers)]
    for stem in stems:
        keygen(stem)
    roster = folder / "roster.txt"
    roster.write_text("".join(f"{keygen(folder / f'client-{i}')}\n" for i in range(clients)))
    settings: dict[str, object] = {"rounds": rounds, "clients": clients, "helpers": helpers}

    with closing(Deployment(folder)) as flower:
        flower.start_link()
        for index in range(clients):
            config = {
                "partition-id": index,
                "drop-in-round": rounds if index == 0 else 0,
                "falkor-key": f"{folder}/client-{index}.key",
                "falkor-helpers": ",".join(f"{stem}.pub" for stem in stems),
            }
            flower.start_node(f"client-{index}", config)
        plain = flower.run(copy_without_falkor(folder / "plain"), settings)
        for stem in stems:  # only now, as plain FedAvg would take them for clients
            config = {
                "falkor-key": f"{stem}.key",
                "falkor-roster": str(roster),
                "falkor-store": f"{stem}.sqlite",
                "falkor-min-clients": 2,
            }
            flower.start_node(stem.name, config)
        return [plain, flower.run(APP, settings)]


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="One round, with three clients and one helper.")
@click.option("--json", "as_json", is_flag=True, help="End with the figures as one line of JSON.")
def main(quick: bool, as_json: bool) -> None:
    """Compare the two models."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that Flower is stopped too
    with tempfile.TemporaryDirectory() as folder:
        plain, secure = run_both(Path(folder), *((1, 3, 1) if quick else (3, 4, 2)))
    error = max(
        float((secure["model"][name] - t).abs().max()) for name, t in plain["model"].items()
    )
    model = new_model()
    model.load_state_dict(secure["model"])
    held_out = accuracy(model, *load_data(99))
    print(f"Accuracy {held_out:.1%}; the two models differ by at most {error:.2g}")
    if as_json:
        figures = {"max_error": error, "accuracy": held_out}
        for name in ("losses", "accuracies"):
            figures |= {name: secure[name], f"plain_{name}": plain[name]}
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
