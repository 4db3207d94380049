"""What each process of test_distributed.py runs. A failed assertion is its exit status."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import falkor_torch as ft
from falkor_torch import distributed, ops
from tests import oracle
from tests.aggregation.federation import Federation, vector
from tests.inputs import carrying_streams, random_streams, tensors

RANK = int(os.environ["RANK"])
SECRET = b"only for this test"
SHAPES = [(0, 0), (0, 5), (3, 0), (1, 1), (101, 7), (2, 8191), (2, 8192), (5, 100_003)]
rng = np.random.default_rng(0)


def check(mask_sum, streams, n):
    np.testing.assert_array_equal(mask_sum(*tensors(streams), n), oracle.mask_sum(*streams, n))


def check_all_shapes(mask_sum):
    for count, n in SHAPES:
        check(mask_sum, random_streams(rng, count), n)
    check(mask_sum, carrying_streams(rng, [2500]), 10_001)


def a_long_lived_server():
    with distributed.workers(secret=SECRET, timeout=60) as mask_sum:
        assert (mask_sum is None) == (RANK != 0)
        if mask_sum is None:
            return
        with pytest.raises(ft.ArgumentError, match="keys must have shape"):
            mask_sum(*tensors(random_streams(rng, 2))[::-1], 5)
        check_all_shapes(mask_sum)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: check(mask_sum, random_streams(rng, 3), n), range(20)))
        federation = Federation(vector(1, -2))
        federation.servers[0] = ft.Server(
            federation.job, federation.identities[0], mask_sum=mask_sum
        )
        for client in federation.clients:
            federation.enrol(client)
        assert federation.open(federation.total(federation.uploads())).mean["w"].tolist() == [1, -2]
    with pytest.raises(ft.ProtocolError, match="released"):
        mask_sum(*tensors(random_streams(rng, 2)), 5)


def the_collective():
    check_all_shapes(distributed.mask_sum)
    keys, ivs = tensors(random_streams(rng, 3))
    for arguments in ((keys + RANK, ivs, 5), (keys, ivs, 5 + RANK)):
        with pytest.raises(ft.ProtocolError, match="keys, ivs or n differ"):
            distributed.mask_sum(*arguments)


def nothing_crosses_in_the_clear():
    streams, sent = random_streams(np.random.default_rng(1), 1), []

    def overhear(name, place):
        def call(*arguments, real=getattr(dist, name)):  # noqa: B008
            result = real(*arguments)
            sent.append(arguments[place].numpy().tobytes())
            return result

        return mock.patch.object(dist, name, call)

    with overhear("broadcast", 0), overhear("gather", 0), overhear("all_gather", 1):
        check(distributed.mask_sum, streams, 10_000)
        with distributed.workers(secret=SECRET) as mask_sum:
            if mask_sum:
                check(mask_sum, streams, 10_000)
    heard = b"".join(sent)
    assert len(heard) > 2 * 8 * 5000
    for secret in (*streams, *oracle.mask_sum(*streams, 10_000)[::500]):
        assert secret.tobytes() not in heard


def idle_for_longer_than_the_timeout():
    dist.barrier()
    with distributed.workers(secret=SECRET, timeout=3) as mask_sum:
        if mask_sum:
            time.sleep(4)
            check(mask_sum, random_streams(rng, 2), 9)


def different_secrets():
    with (
        pytest.raises(ft.ProtocolError, match="different secrets" if RANK else "died"),
        distributed.workers(secret=SECRET + bytes([RANK + 1]), timeout=3),
    ):
        pytest.fail("no rank may start")


def a_worker_dies_in_a_sum():
    def die_if_asked(keys, ivs, n, real=ft.mask_sum, **options):
        return os._exit(0) if RANK and n == 13 else real(keys, ivs, n, **options)

    with (
        mock.patch.object(ops, "mask_sum", die_if_asked),
        distributed.workers(secret=SECRET) as mask_sum,
    ):
        for message in ("has died", "lost or released"):
            with pytest.raises(ft.ProtocolError, match=message):
                mask_sum(*tensors(random_streams(rng, 2)), 13)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "own-group":
        dist.init_process_group("gloo")
    for name in sys.argv[2:]:
        globals()[name]()
        if RANK == 0:
            os.write(1, f"{name}\n".encode())
