import contextlib

import pytest

from testbed.cluster import Cluster
from testbed.link import Link
from tests.services.parties import MODEL


@pytest.fixture
def deploy(tmp_path):
    """Start a cluster, and return it with its clients, who have joined.

    `cluster.uplink` leads from the funnel `uplink` to its parent, `cluster.access` from clients to
    the leaf `access`, and `cluster.to_server` from the root to the first server.
    """
    with contextlib.ExitStack() as stack:

        def deploy(clients=4, template=MODEL, uplink=None, access=None, to_server=False, **options):
            cluster = Cluster(tmp_path, template, clients, **options)

            def link_from(name, target):
                link = stack.enter_context(contextlib.closing(Link(cluster.addresses[target])))
                config = tmp_path / f"{name}.toml"
                config.write_text(
                    config.read_text().replace(cluster.addresses[target], link.address)
                )
                return link

            if uplink:
                cluster.uplink = link_from(uplink, options["tree"][uplink])
            if to_server:
                cluster.to_server = link_from("root", "server-0")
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
