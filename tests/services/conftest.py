import contextlib

import pytest

from benchmarks.cluster import Cluster
from tests.services.parties import MODEL


@pytest.fixture
def deploy(tmp_path):
    """Start a cluster, and return it with its clients, who have joined."""
    with contextlib.ExitStack() as stack:

        def deploy(clients=4, template=MODEL, **options):
            cluster = stack.enter_context(Cluster(tmp_path, template, clients, **options))
            joined = [cluster.client(index) for index in range(clients)]
            for client in joined:
                client.join()
            return cluster, joined

        yield deploy
    for log in tmp_path.glob("*.log"):
        assert "Traceback" not in log.read_text(), log.read_text()
