"""What each process of test_distributed.py runs. A failed assertion is its exit status."""

import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import falkor_torch as ft
from falkor_torch import distributed, ops
from falkor_torch.crypto import sealing
from falkor_torch.distributed import collective, parts, team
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
        with pytest.raises((RuntimeError, MemoryError)):  # no room, which loses no worker
            mask_sum(*tensors(random_streams(rng, 2)), 2**48)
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


def each_way_to_sum():
    """Yield the collective on every rank, and then the workers' function on rank 0."""
    yield distributed.mask_sum
    with distributed.workers(secret=SECRET, timeout=60) as mask_sum:
        if mask_sum:
            yield mask_sum


def several_pieces():
    """Their odd size starts them inside an AES block, and does not divide among the ranks."""
    rng = np.random.default_rng(2)
    cases = [(random_streams(rng, 5), n) for n in (20_002, 20_003, 20_004, 60_009, 75_000)]
    cases.append((carrying_streams(rng, [10_001, 25_000]), 61_000))
    with (
        mock.patch.object(parts, "PIECE_WORDS", 20_003),
        mock.patch.object(team, "_STREAMS_IN_A_MESSAGE", 2),
        mock.patch.object(sealing, "seal_into", wraps=sealing.seal_into) as seal,
    ):
        for mask_sum in each_way_to_sum():
            for streams, n in cases:
                check(mask_sum, streams, n)
    sealed = [call.args for call in seal.call_args_list]
    assert max(len(message) for _, message, *_ in sealed) <= 8 * 20_003
    keys = [key for key, message, *_ in sealed if len(message) != 24]  # all but the orders
    assert len(keys) == len(set(keys)) > 2 * len(cases)


def scratch_is_bounded():
    """Of an output of 128 MB, no rank holds a further quarter. Run it first: peaks only grow."""
    keys, ivs = tensors(random_streams(np.random.default_rng(3), 1))
    n, before = 2**24, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def grown_bytes():
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return (peak - before) * (1 if sys.platform == "darwin" else 1024)

    with mock.patch.object(parts, "PIECE_WORDS", 2**17):
        with distributed.workers(secret=SECRET) as mask_sum:
            if mask_sum:
                mask_sum(keys, ivs, n)
        assert grown_bytes() < (0.25 if RANK else 1.25) * 8 * n
        distributed.mask_sum(keys, ivs, n)
        assert grown_bytes() < 1.25 * 8 * n


def beyond_two_to_the_32():
    """The output is a sparse file, and only its last two pieces are computed."""
    streams, n = random_streams(np.random.default_rng(4), 2), 2**32 + 10_001

    def sparse_zeros(count, device, real=ops.zero_words):
        if count < n:
            return real(count, device)
        with tempfile.TemporaryFile() as file:
            return torch.from_numpy(np.memmap(file, np.int64, "w+", shape=count))

    def last_pieces(count, ranks):
        return list(parts.pieces(count, ranks))[-2:]

    with (
        mock.patch.object(ops, "zero_words", sparse_zeros),
        mock.patch.object(team, "pieces", last_pieces),
        mock.patch.object(collective, "pieces", last_pieces),
    ):
        for mask_sum in each_way_to_sum():
            tail = mask_sum(*tensors(streams), n)[2**32 :]
            np.testing.assert_array_equal(tail, oracle.mask_sum(*streams, 10_001, 2**32))


def a_replayed_part_is_refused():
    """A worker sends its part of one sum again, in the place of the same part of the next."""
    first = {}

    def replay(sealed, *arguments, real=dist.send):
        real(first.setdefault(len(sealed), sealed), *arguments)

    streams = random_streams(np.random.default_rng(5), 2)
    with (
        mock.patch.object(dist, "send", replay),
        pytest.raises(ft.ProtocolError, match="died") if RANK else nullcontext(),
        distributed.workers(secret=SECRET, timeout=3) as mask_sum,
    ):
        check(mask_sum, streams, 10_000)
        with pytest.raises(ft.ProtocolError, match="was damaged"):
            mask_sum(*tensors(streams), 10_000)


def nothing_crosses_in_the_clear():
    streams, sent = random_streams(np.random.default_rng(1), 1), []

    def overhear(name, place):
        def call(*arguments, real=getattr(dist, name)):  # noqa: B008
            result = real(*arguments)
            sent.append(arguments[place].numpy().tobytes())
            return result

        return mock.patch.object(dist, name, call)

    with overhear("broadcast", 0), overhear("send", 0), overhear("all_gather", 1):
        check(distributed.mask_sum, streams, 10_000)
        with distributed.workers(secret=SECRET) as mask_sum:
            if mask_sum:
                check(mask_sum, streams, 10_000)
    heard = b"".join(sent)
    assert len(heard) > (1 + RANK) * 8 * 5000
    for secret in (*streams, *oracle.mask_sum(*streams, 10_000)[::500]):
        assert secret.tobytes() not in heard


def a_worker_falls_silent():
    def stall(sealed, *arguments, real=dist.send):
        if len(sealed) > sealing.SEAL_BYTES:
            time.sleep(4)
        real(sealed, *arguments)

    dist.barrier()
    with (
        mock.patch.object(dist, "send", stall),
        pytest.raises(ft.ProtocolError, match="cannot be reached"),
        distributed.workers(secret=SECRET, timeout=2) as mask_sum,
    ):
        mask_sum(*tensors(random_streams(rng, 2)), 5)
    dist.barrier()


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
    if dist.is_initialized():
        dist.destroy_process_group()  # or gloo's threads may abort the exit
