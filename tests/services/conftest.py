import contextlib

import pytest

from testbed.cluster import Cluster
from testbed.link import Link
from tests.services.parties import MODEL


@pytest.fixture
def deploy(tmp_path):
    """Start a cluster, and return it with its clients, who have joined.

    `cluster.uplink` leads from the funnel `uplink` to its parent, and `cluster.access` from
    clients to the leaf `access`.
    """
    with contextlib.ExitStack() as stack:

        def deploy(clients=4, template=MODEL, uplink=None, access=None, **options):
            cluster = Cluster(tmp_path, template, clients, **options)
            if uplink:
                parent = cluster.addresses[options["tree"][uplink]]
                cluster.uplink = stack.enter_context(contextlib.closing(Link(parent)))
                config = tmp_path / f"{uplink}.toml"
                config.write_text(config.read_text().replace(parent, cluster.uplink.address))
            if access:
                link = Link(cluster.addresses[access])
                cluster.access = stack.enter_context(contextlib.closing(link))
                with (tmp_path / f"{access}.toml").open("a") as config:
                    config.write(f'address = "{link.address}"\n')
            stack.enter_context(cluster)
            joined = [cluster.client(index) for index in range(clients)]
            for client in joined:
                client.join()
            return cluster, joined

        yield deploy
    for log in tmp_path.glob("*.log"):
        assert "Traceback" not in log.read_text(), log.read_text()
