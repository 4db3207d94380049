import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import falkor_torch as ft
from falkor_torch import ops
from tests import oracle
from tests.inputs import carrying_streams, random_rows, random_streams, tensors
from tests.tools import python


def zeros(*shape, dtype=torch.uint8, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


def test_known_answer():
    secret = torch.arange(48, dtype=torch.uint8)[None]
    keys, ivs = ft.derive_keys(secret, torch.tensor([[0] * 7 + [1]], dtype=torch.uint8))
    assert (
        bytes(keys[0]).hex() == "7fb745e4dcf52d475bae975f3ca1084bce2d3ab02d658d6f71288a493583b22c"
    )
    assert bytes(ivs[0]).hex() == "53a5552c8ddc8a929e322849a499d0b5"
    words = [word % 2**64 for word in ft.mask_sum(keys, ivs, 3).tolist()]
    assert words == [0xE092942917F14E1C, 0xC42C5EB41741C871, 0x26FB30715B1F5F7B]


@given(st.integers(0, 40), st.integers(0, 5000), st.integers(0, 2**63 - 1), st.integers(0))
def test_mask_sum_equals_openssl(count, n, offset, seed):
    streams = random_streams(np.random.default_rng(seed), count)
    found = ft.mask_sum(*tensors(streams), n, offset=offset)
    assert found.dtype == torch.int64
    np.testing.assert_array_equal(found, oracle.mask_sum(*streams, n, offset))


@pytest.mark.parametrize(("count", "n"), [(3, 600_001), (100, 40_000), (3000, 17), (1, 70_000)])
def test_any_number_of_threads_gives_the_same(rng, threads, count, n):
    streams = random_streams(rng, count)
    np.testing.assert_array_equal(
        ft.mask_sum(*tensors(streams), n, offset=3), oracle.mask_sum(*streams, n, 3)
    )
    np.testing.assert_array_equal(
        ops.negated_mask_sum(*tensors(streams), n), -oracle.mask_sum(*streams, n)
    )


def test_every_back_end_of_the_real_library_carries():
    program = """
import numpy as np, falkor_torch as ft
from tests import inputs, oracle
streams = inputs.carrying_streams(np.random.default_rng(0), [1, 255, 256, 257, 8192, 9000])
found = ft.mask_sum(*inputs.tensors(streams), 20_001)
assert np.array_equal(found, oracle.mask_sum(*streams, 20_001))
print(ft.ops.aes_backends()[0])
"""
    for backend in ops.aes_backends()[1]:
        assert python("-c", program, FALKOR_AES_BACKEND=backend).stdout.strip() == backend


def test_a_carry_that_the_offset_reaches(rng):
    streams = carrying_streams(rng, [10**6 + 300])
    found = ft.mask_sum(*tensors(streams), 3000, offset=2 * 10**6)
    np.testing.assert_array_equal(found, oracle.mask_sum(*streams, 3000, 2 * 10**6))


@given(st.integers(0, 600), st.integers(0, 51), st.integers(0))
def test_derive_keys_equals_hashlib(count, salt_bytes, seed):
    rng = np.random.default_rng(seed)
    inputs = random_rows(rng, count, 48), random_rows(rng, count, salt_bytes)
    for ours, theirs in zip(
        ft.derive_keys(*tensors(inputs)), oracle.derive_keys(*inputs), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)


def test_inputs_may_be_views(rng):
    block = random_rows(rng, 10, 101)
    rows = torch.from_numpy(block)
    found = ft.mask_sum(rows[::2, 1:33], rows.flatten()[3:83].view(5, 16), 9)
    ivs = block.ravel()[3:83].reshape(5, 16)
    np.testing.assert_array_equal(found, oracle.mask_sum(block[::2, 1:33], ivs, 9))
    keys, _ = ft.derive_keys(rows[:, :48], rows[0, :8].expand(10, 8))
    np.testing.assert_array_equal(keys, oracle.derive_keys(block[:, :48], [block[0, :8]] * 10)[0])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ft.mask_sum(zeros(2, 32, dtype=torch.int8), zeros(2, 16), 1), "dtype uint8"),
        (lambda: ft.mask_sum(zeros(2, 16), zeros(2, 16), 1), r"keys must have shape \[clients, 32"),
        (lambda: ft.mask_sum(zeros(2, 32), zeros(32), 1), "ivs must have shape"),
        (lambda: ft.mask_sum(zeros(2, 32), zeros(3, 16), 1), "same number of rows"),
        (lambda: ft.mask_sum(zeros(2, 32), zeros(2, 16, device="meta"), 1), "one device"),
        (lambda: ft.mask_sum(zeros(2, 32).to_sparse(), zeros(2, 16), 1), "dense"),
        (lambda: ft.mask_sum(zeros(2, 32), zeros(2, 16), -1), "n must be from 0"),
        (lambda: ft.mask_sum(zeros(2, 32), zeros(2, 16), 1.0), "n must be an integer"),
        (lambda: ft.mask_sum(zeros(2, 32), zeros(2, 16), 1, offset=-1), "offset must be"),
        (lambda: ft.derive_keys(zeros(2, 32), zeros(2, 8)), "secrets must have shape"),
        (lambda: ft.derive_keys(zeros(2, 48), zeros(2, 52)), "up to 51 bytes"),
        (lambda: ft.derive_keys(zeros(2, 48), zeros(1, 8)), "same number of rows"),
        (lambda: ft.derive_keys(zeros(2, 48, device="meta"), zeros(2, 8)), "one device"),
    ],
)
def test_bad_arguments_name_the_cause(call, cause):
    with pytest.raises(ft.ArgumentError, match=cause):
        call()


def test_an_error_does_not_show_the_key():
    with pytest.raises(ft.ArgumentError, match="keys must be of type Tensor") as caught:
        ft.mask_sum(b"my secret key", zeros(1, 16), 1)
    assert "secret" not in str(caught.value)


def test_opcheck(rng):
    keys, ivs = tensors(random_streams(rng, 3))
    salted = tensors([random_rows(rng, 3, 48), random_rows(rng, 3, 8)])
    for op, arguments in (
        (torch.ops.falkor.mask_sum, (keys, ivs, 5)),
        (torch.ops.falkor.mask_sum, (keys, ivs, 5, 3)),
        (torch.ops.falkor.derive_keys, salted),
    ):
        assert set(torch.library.opcheck(op, tuple(arguments)).values()) == {"SUCCESS"}


def test_the_first_call_may_be_compiled():
    program = """
import torch, falkor_torch as ft
def masks(secrets, n):
    return ft.mask_sum(*ft.derive_keys(secrets, secrets[:, :8]), n, offset=n) + 1
compiled = torch.compile(masks, backend="aot_eager", fullgraph=True, dynamic=True)
secrets = torch.randint(256, (3, 48), dtype=torch.uint8)
print(all(torch.equal(compiled(secrets, n), masks(secrets, n)) for n in (5, 9)))
"""
    assert python("-c", program).stdout.strip() == "True"


def test_other_python_threads_run_meanwhile():
    """With forced switching off, the main thread can only run again if the op lets it."""
    inputs, events = (zeros(4000, 32), zeros(4000, 16), 100_000), []
    ft.mask_sum(*inputs[:2], 1)
    worker = threading.Thread(target=lambda: events.append(len(ft.mask_sum(*inputs))))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker.start()
        events.append("main")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert events == ["main", 100_000]


@pytest.mark.parametrize("wanted", [1, 3])
def test_it_follows_set_num_threads(wanted):
    program = f"""
import os, torch, falkor_torch as ft
torch.set_num_threads({wanted})
keys = torch.empty(10, 32, dtype=torch.uint8)
ft.mask_sum(keys, keys[:, :16], 1)
before = len(os.listdir("/proc/self/task"))
ft.mask_sum(keys, keys[:, :16], 10**6)
print(len(os.listdir("/proc/self/task")) - before + 1)
"""
    assert int(python("-c", program).stdout) == wanted


def test_large_outputs_are_recycled_only_once_they_are_free(rng):
    n, streams = 5_000_000, random_streams(rng, 1)
    view = ft.mask_sum(*tensors(streams), n)[-9:]
    dropped = ft.mask_sum(*tensors(random_streams(rng, 2)), n).data_ptr()
    recycled = ops.zero_words(n, "cpu")
    assert recycled.data_ptr() == dropped
    assert not recycled.resize_(n + 1)[:n].any()
    np.testing.assert_array_equal(view, oracle.mask_sum(*streams, 9, n - 9))
