"""The deployment page, followed by hand with loopback in place of its hosts."""

import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors.torch
import torch

from testbed.cluster import free_port, start_service
from tests.services.test_files import falkor
from tests.tools import ROOT

PAGE = (ROOT / "docs/deployment.md").read_text()
HOSTS = {"server-0": "a", "server-1": "b", "server-2": "c", "root": "root"}
HOSTS |= {"leaf-0": "leaf-0", "leaf-1": "leaf-1"}


def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    addresses = {host: f"127.0.0.1:{free_port()}" for host in [*HOSTS.values(), "dealer"]}

    def local(text):
        return re.sub(r"([\w-]+)\.example\.org:8443", lambda host: addresses[host[1]], text)

    def blocks(language):
        return re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL)

    save_model, client_loop, coordinator_loop = map(local, blocks("python"))
    model = torch.nn.Linear(2, 1)
    start = model.bias.item()
    exec(save_model, {"model": model, "safetensors": safetensors})
    falkor(f"keygen {' '.join(list(HOSTS)[1:])}")
    Path("roster.txt").write_text(blocks("text")[0] + falkor("keygen c0 c1 c2"))
    for command in blocks("sh"):
        falkor(" ".join(shlex.split(command.replace("\\\n", ""), comments=True)[1:]))
    server, root, leaf, _ = blocks("toml")
    for name, host in HOSTS.items():
        config = {"s": server, "r": root, "l": leaf}[name[0]].replace(
            "0.0.0.0:8443", addresses[host]
        )
        Path(f"{name}.toml").write_text(local(re.sub("server-0|leaf-0", name, config)))

    def run_client(index):
        names = {
            "model": torch.nn.Linear(2, 1),
            "data": "rows",
            "train": lambda m: m.bias.data.add_(index),
        }
        exec(client_loop.replace("client.key", f"c{index}.key"), names)

    services = [start_service(tmp_path / name) for name in HOSTS]
    try:
        with ThreadPoolExecutor(3) as pool:
            clients = pool.map(run_client, range(3))
            exec(coordinator_loop, {"model": model})
            list(clients)
    finally:
        for process in services:
            process.kill()
    assert abs(model.bias.item() - start - 5) < 1e-5
