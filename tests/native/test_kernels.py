"""One set of cases for every back end: each CPU's, and the CUDA sources on the host shim."""

import numpy as np
import pytest
import torch

from tests import oracle
from tests.inputs import carrying_streams, random_rows, random_streams

SUM, NEGATED_SUM, ADD_TO_OUTPUT = range(3)
FORMATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint64]


def check_mask_sum(driver, streams, n, offset=0, write=SUM, rows=None):
    before = np.random.default_rng(n).integers(-(2**63), 2**63, n, np.int64)
    command, choice = ("mask_sum", ()) if rows is None else ("chosen_kernel", (rows,))
    (found,) = driver.call(command, *streams, before, offset, write, *choice, returns=[np.int64])
    total = oracle.mask_sum(*streams, n, offset)
    np.testing.assert_array_equal(found, [total, -total, before + total][write])


def mask_update(
    driver, streams, tensors, weight, limit=2**61, in_place=(), bits=24, seed=None, starts=()
):
    """Return the masked words with the trailer of their checksums. A seed pairs the floats."""
    arguments = driver, streams, tensors, weight, limit, in_place, bits, seed, starts
    words, checksums, refused = mask_range(*arguments)
    words, n = words.copy(), len(words) - 4
    counts = [weight + 1, (n + 1) * weight + n + 2]
    words[n:] += [
        weight,
        1,
        *(oracle.signed(int(a) + b) for a, b in zip(checksums, counts, strict=True)),
    ]
    return words, refused


def mask_range(driver, streams, tensors, weight, limit, in_place, bits, seed, starts, position=0):
    places, segments = [], []
    for index, tensor in enumerate(tensors):
        data = tensor.view(torch.uint8).numpy()
        paired = seed is not None and tensor.is_floating_point()
        places.append(np.zeros(len(tensor) - paired * (len(tensor) // 2), np.int64))
        if index in in_place:
            places[-1].view(np.uint8)[: len(data)] = data
        segments += [b"" if index in in_place else data, FORMATS.index(tensor.dtype)]
        segments += [
            len(tensor),
            paired,
            starts[index].view(torch.uint8).numpy() if starts else b"",
        ]
    words = np.concatenate([*places, np.zeros(4, np.int64)])
    arguments = *streams, weight, bits, limit, limit, seed or 0, position, words, len(tensors)
    returns = [np.int64, np.int64, np.int32]
    return driver.call("mask_update", *arguments, *segments, returns=returns)


def test_mask_sum_of_any_length(kernels, rng):
    for count, n in [(0, 5), (3, 0), (1, 1), (9, 33), (2, 1023), (2, 1025), (3, 50_001), (70, 700)]:
        check_mask_sum(kernels, random_streams(rng, count), n)


@pytest.mark.parametrize("write", [SUM, NEGATED_SUM, ADD_TO_OUTPUT])
def test_mask_sum_from_any_offset(kernels, rng, write):
    for count, n, offset in [(0, 3, 1), (2, 1, 1), (3, 2100, 2**63 - 1), (600, 20, 7)]:
        check_mask_sum(kernels, random_streams(rng, count), n, offset, write)


def test_carry_out_of_every_counter_byte(kernels, rng):
    check_mask_sum(kernels, carrying_streams(rng, [1, 4, 17]), 47)
    check_mask_sum(kernels, carrying_streams(rng, [1, 256, 513, 1040]), 2101)


@pytest.mark.parametrize("rows", [0, 1, 2, 4, 8], ids="rows={}".format)
def test_each_cuda_kernel(cuda_kernels, rng, rows):
    """The driver also checks that no key stays in shared memory, and that no bank conflicts."""
    tile = 256 * rows or 4  # blocks; 0 rows is the narrow kernel
    check_mask_sum(
        cuda_kernels, carrying_streams(rng, [1, tile - 1, tile]), 2 * tile + 3, rows=rows
    )
    check_mask_sum(cuda_kernels, random_streams(rng, 1), 6 * tile + 1, 5, NEGATED_SUM, rows)


def test_wide_kernel_across_many_stagings_and_tiles(cuda_kernels, rng):
    keys, ivs = random_streams(rng, 256)
    ivs[:, 15] = range(256)
    check_mask_sum(cuda_kernels, (keys, ivs), 600, rows=1)
    check_mask_sum(cuda_kernels, random_streams(rng, 3), 512 * 65 + 1, rows=1)  # by plain stores


def test_the_rule_that_picks_a_cuda_kernel(cuda_kernels):
    def plan(clients, n):
        (fields,) = cuda_kernels.call("plan", clients, (n + 1) // 2, returns=[np.int64])
        return dict(zip(["rows", "tables", "blocks", "split", "single"], fields, strict=True))

    cuda_kernels.call("card", 132, 227 * 1024)
    assert plan(1_000_000, 10)["rows"] == plan(100_000, 400)["rows"] == 0
    assert plan(1_000, 10_302)["rows"] > 0
    assert plan(254_555, 186_657)["rows"] == 8
    assert plan(254_555, 186_657)["blocks"] == plan(1_000_000, 10)["blocks"] == 132
    assert plan(3, 100_000_000)["single"]
    assert plan(2**31 - 1, 2**32)["split"] > 2**32
    assert plan(1, 1)["tables"] == 2
    cuda_kernels.call("card", 40, 64 * 1024)
    assert plan(1, 1)["tables"] == 1


def test_derive_keys(kernels, rng):
    for count, salt_bytes in [(0, 8), (1, 0), (7, 1), (9, 2), (8, 3), (1030, 48), (3, 51)]:
        secrets, salts = random_rows(rng, count, 48), random_rows(rng, count, salt_bytes)
        found = kernels.call("derive_keys", secrets, salts, salt_bytes, returns=[np.uint8] * 2)
        for ours, theirs in zip(found, oracle.derive_keys(secrets, salts), strict=True):
            np.testing.assert_array_equal(ours, theirs.ravel())


def test_fold(kernels, rng):
    for n in (1, 7, 70_003):
        words, total = rng.integers(-(2**63), 2**63, (2, n), np.int64)
        for position in (0, 2**39 + 1):
            checksums, added = kernels.call("fold", words, total, position, returns=[np.int64] * 2)
            assert checksums.tolist() == oracle.checksums(words, position)
        np.testing.assert_array_equal(added, words + total)


def test_mask_update(kernels, rng):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    tensors = [
        halves[halves.isfinite()],
        torch.randn(37).bfloat16(),
        torch.randn(1001) * 1e4,
        torch.arange(-9, 9).double() * 2**-25,  # ties
        torch.randn(50).double() * 2**32,
        torch.randint(-(2**58), 2**58, (5,)),
        torch.randint(2**58, (5,)).to(torch.uint64),
    ]
    streams = random_streams(rng, 2)
    words, refused = mask_update(kernels, streams, tensors, 3, in_place=[4, 5])
    assert not refused.any()
    expected = oracle.encode(tensors, 3) + oracle.mask_sum(*streams, len(words))
    np.testing.assert_array_equal(words, expected)


@pytest.mark.parametrize("seed", [None, 7])
def test_mask_update_from_a_position(kernels, rng, seed):
    tensors, streams, position = (
        [torch.randn(40_001), torch.arange(3)],
        random_streams(rng, 2),
        2**39 + 6,
    )
    words, checksums, _ = mask_range(kernels, streams, tensors, 3, 2**61, (), 9, seed, (), position)
    if seed:
        plain = oracle.encode_in_pairs(tensors, 3, 9, seed + 2 * position)
    else:
        plain = oracle.encode(tensors, 3, 9)
    plain[-4:] = 0
    assert checksums.tolist() == oracle.checksums(plain, position)
    np.testing.assert_array_equal(words, plain + oracle.mask_sum(*streams, len(words), position))


def test_mask_update_flags_exactly_what_does_not_fit(kernels, rng):
    def last_of_many(value, dtype):
        return torch.tensor([0] * 40 + [value], dtype=dtype)

    limit = 2 * 2**24
    cases = {
        (1.0, torch.float32): 0,
        (-1.0000001, torch.float32): 1,
        (float("nan"), torch.float16): 1,
        (float("inf"), torch.float16): 1,
        (float("-inf"), torch.bfloat16): 1,
        (1e308, torch.float64): 1,
        (-(2**24), torch.int64): 0,
        (2**24 + 1, torch.int64): 1,
        (-(2**63), torch.int64): 1,
        (2**64 - 1, torch.uint64): 1,
    }
    tensors = [last_of_many(*case) for case in cases]
    _, refused = mask_update(kernels, random_streams(rng, 1), tensors, 2, limit)
    assert refused.tolist() == list(cases.values())


def test_mask_update_in_pairs(kernels, rng):
    tensors = [
        torch.randn(3).half(),
        torch.randn(38).bfloat16(),
        torch.randn(33_001),  # across a tile
        torch.randint(-(2**58), 2**58, (5,)),
        torch.tensor([-1, 1, 1, -1, -1, -1, 0, 1e-9, -1e-9]).double() * 2**17,
        torch.randn(77),
    ]
    streams, seed = random_streams(rng, 2), 2**32 - 99
    words, refused = mask_update(kernels, streams, tensors, 3, in_place=[5], bits=10, seed=seed)
    assert not refused.any()
    expected = oracle.encode_in_pairs(tensors, 3, 10, seed) + oracle.mask_sum(*streams, len(words))
    np.testing.assert_array_equal(words, expected)


@pytest.mark.parametrize("seed", [None, 7])
def test_mask_update_takes_each_tensor_from_its_start(kernels, rng, seed):
    def model():
        floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        integers = torch.randint(2**40, (2, 5))
        sizes = zip((3, 38, 33_001, 9), floats, strict=True)
        return [
            *(torch.randn(n).to(t) for n, t in sizes),
            integers[0],
            integers[1].to(torch.uint64),
        ]

    def wide(tensor):
        return tensor.double() if tensor.is_floating_point() else tensor.long()

    starts, ends, streams = model(), model(), random_streams(rng, 2)
    changes = [wide(start) - wide(end) for start, end in zip(starts, ends, strict=True)]
    words, refused = mask_update(kernels, streams, ends, 3, in_place=[4], seed=seed, starts=starts)
    assert not refused.any()
    plain = oracle.encode_in_pairs(changes, 3, 24, seed) if seed else oracle.encode(changes, 3)
    np.testing.assert_array_equal(words, plain + oracle.mask_sum(*streams, len(words)))


def test_either_lane_is_flagged(kernels, rng):
    values = {1.0: 0, -1.0: 0, 1.0000001: 1, -1.0000001: 1, torch.nan: 1, torch.inf: 1}
    places = (0, 1, 38, 39, 40)
    tensors = [torch.zeros(41).index_fill(0, torch.tensor(i), x) for x in values for i in places]
    _, refused = mask_update(kernels, random_streams(rng, 1), tensors, 2, 2**57, seed=0)
    assert refused.tolist() == [flag for flag in values.values() for _ in places]
