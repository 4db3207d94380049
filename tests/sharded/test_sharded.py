"""Models that FSDP2 has sharded, over real ranks."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import falkor_torch as ft
from falkor_torch.services import RemoteClient
from falkor_torch.storage import files
from testbed.cluster import Cluster
from tests.services.parties import write_model
from tests.sharded.models import whole_net
from tests.tools import python


def torchrun(*cases, **environment):
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 4"
    program = "-m", "tests.sharded.ranks", *cases
    done = python(*launch.split(), *program, GLOO_SOCKET_IFNAME="lo", **environment)
    assert re.findall(r"^\w+$", done.stdout, re.MULTILINE) == list(cases)


@contextlib.contextmanager
def deployed(folder, net, **options):
    """Start a cluster of two clients, and leave in its folder all that the ranks need."""
    folder.mkdir()
    with Cluster(folder, net.state_dict(), 2, **options) as cluster:
        (folder / "address").write_text(cluster.addresses["root"])
        for index, identity in enumerate(cluster.client_identities):
            files.write_whole(folder / f"{index}.key", identity.to_buffers())
            cluster.client(index).join()
        yield cluster


def test_with_no_services():
    torchrun(
        "any_range_is_read_and_loaded",
        "the_roles_take_a_sharded_model",
        "one_ranks_fault_is_raised_on_all",
        "a_local_federation_under_hsdp",
        "all_ranks_get_the_same_noise",
        "beside_tensor_parallelism",
        "a_received_model_mixes_with_dtensors",
        "waiting_ranks_hear_from_the_first",
        "the_first_rank_dies",
    )


def test_in_a_deployment(tmp_path):
    faint = ft.Privacy(clip_norm=100, noise_multiplier=1e-6, rounds=9)
    bare, other = whole_net(width=5, buffers=False), whole_net(1).state_dict()

    def take_part(cluster):
        client = RemoteClient(
            cluster.job, cluster.client_identities[1], cluster.addresses["root"], patience=60
        )
        client.take_part(lambda _: (other, 1))

    with (
        ThreadPoolExecutor(1) as pool,
        deployed(tmp_path / "large", whole_net()) as large,
        deployed(tmp_path / "small", whole_net(width=5)),
        deployed(tmp_path / "private", bare, privacy=faint, updates="models"),
    ):
        plain_client = pool.submit(take_part, large)
        torchrun(
            "the_documented_loops",
            "with_a_group_one_rank_talks",
            "ranks_that_disagree_send_nothing",
            "privacy_counts_once",
            CLUSTERS=str(tmp_path),
        )
        plain_client.result()


def test_without_ranks_nothing_changes():
    assert type(write_model({"w": torch.ones(2)}).state_dict()["w"]) is torch.Tensor
    program = """
import sys, torch, falkor_torch as ft, falkor_torch.services
state = {"w": torch.nn.Parameter(torch.ones(2))}
ft.LocalFederation(state, 2, min_clients=2).aggregate([(0, state, 1), (1, state, 1)], model=state)
assert "torch.distributed.tensor" not in sys.modules
"""
    python("-c", program)


def test_a_group_must_be_one(tmp_path):
    cluster = Cluster(tmp_path, {"w": torch.ones(2)}, 1)
    with pytest.raises(ft.ArgumentError, match="group must be a process group"):
        RemoteClient(cluster.job, cluster.client_identities[0], "127.0.0.1:1", group=[0, 1])
