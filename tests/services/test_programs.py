"""The example, and a server under torchrun."""

import subprocess
import sys

from testbed.cluster import Cluster
from tests.services.parties import MODEL, assert_mean_of, eventually, take_part
from tests.tools import ROOT, figures


def test_the_deployment_example():
    found = figures("examples/deployment.py", "--quick", "--lose-store")
    assert found["max_error"] < 1e-6
    assert (found["distance"] < 0.2, found["clients"]) == (True, 3)


def test_the_deployment_example_with_privacy():
    found = figures("examples/deployment.py", "--quick", "--privacy", "--lose-store")
    assert 0.005 < found["max_error"] < 0.1  # the noise has a deviation of about 0.01
    assert (found["distance"] < 0.5, found["clients"]) == (True, 3)


def test_a_server_spread_over_two_ranks(tmp_path):
    cluster = Cluster(tmp_path, MODEL, 2)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, "-m", "falkor_torch", "serve", "server", tmp_path / "server-0.toml"]
    with subprocess.Popen(command, cwd=ROOT) as ranks:
        try:
            cluster.start("root", "server-1")
            eventually(
                lambda: ranks.poll() is not None or (tmp_path / "server-0.store").exists(), 120
            )
            assert ranks.poll() is None
            clients = [cluster.client(index) for index in range(2)]
            for client in clients:
                client.join()
            cluster.coordinator.open_round(MODEL, deadline=600)
            take_part(clients, range(2))
            assert_mean_of(cluster.coordinator.result(timeout=60), range(2))
        finally:
            ranks.terminate()
            cluster.kill(*cluster.processes)
