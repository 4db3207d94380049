"""The generator and the ciphers on CUDA, against the CPU."""

import pytest
import torch

import falkor_torch as ft
from falkor_torch import ops
from tests.emulator import EMULATED
from tests.inputs import FLOATS, INTEGERS, RANDOM_OPS, raw_bytes

KEY, IV = bytes(range(32)), b"\xff" * 15 + b"\x00"
FINISHED_BY_TORCH = ("normal.", "_sample_dirichlet", "rrelu", "_fused_dropout")


@pytest.mark.parametrize("dtype", FLOATS[:4], ids=str)
@pytest.mark.parametrize("name", RANDOM_OPS)
def test_a_key_draws_the_same_on_both_devices(name, dtype):
    generators = {device: ft.secure_generator(KEY) for device in ("cpu", "cuda")}
    for shape in [(1, 5), (0, 5), (401, 1003)]:
        cpu, gpu = (
            RANDOM_OPS[name](torch.zeros(shape, dtype=dtype, device=device), generator)
            for device, generator in generators.items()
        )
        assert gpu.is_cuda
        exactly = {} if name.startswith(FINISHED_BY_TORCH) else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(gpu.cpu(), cpu, **exactly)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(dtype):
    bounds = [(), (2,)] if dtype == torch.bool else [(), (3, 100)]
    for arguments in bounds + [(10**9,), (3 * 2**61,)] * (dtype == torch.int64):
        cpu, gpu = (
            torch.empty(100_003, dtype=dtype, device=device).random_(
                *arguments, generator=ft.secure_generator(KEY)
            )
            for device in ("cpu", "cuda")
        )
        assert raw_bytes(gpu) == raw_bytes(cpu)


def test_one_generator_serves_both_devices_and_any_strides():
    mixed, cpu_only = ft.secure_generator(KEY), ft.secure_generator(KEY)
    for device in ("cuda", "cpu", "cuda"):
        out = torch.zeros(70, 30, device=device).t()[::2].normal_(generator=mixed)
        assert torch.equal(out.cpu(), torch.randn(15, 70, generator=cpu_only))


@pytest.mark.skipif(EMULATED, reason="over 2^28 AES blocks take minutes on the emulator")
def test_more_than_four_gigabytes():
    n = 2**29 + 1001
    if torch.cuda.mem_get_info()[0] < 10 * n:
        pytest.skip("too little GPU memory")
    words = torch.empty(n, dtype=torch.int64, device="cuda")
    words.random_(-(2**63), None, generator=ft.secure_generator(KEY))
    key = torch.tensor([list(KEY)], dtype=torch.uint8)
    assert torch.equal(words[-9:].cpu(), ft.mask_sum(key, key[:, :16] * 0, 9, offset=n - 9))
    assert not ft.aes_ctr(words, KEY, bytes(16), out=words).any()


@pytest.mark.filterwarnings("ignore:.*CUDA Graph is empty")
@pytest.mark.parametrize(
    "call",
    [
        RANDOM_OPS["normal_"],
        RANDOM_OPS["randperm"],
        torch.poisson,
        lambda out, _: ft.aes_ctr(out, KEY, IV),
    ],
)
def test_capture_in_a_graph_is_refused(call):
    out, generator = torch.zeros(4, 4, device="cuda"), ft.secure_generator()
    call(out, generator)
    out.zero_()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="CUDA graph"):
        call(out, generator)


@pytest.mark.parametrize("key_bytes", [16, 24, 32])
def test_aes_ctr(key_bytes):
    data = torch.randint(256, (3_000_003,), dtype=torch.uint8)
    for part in (slice(None), slice(1, None), slice(5), slice(None, None, 2)):
        found = ft.aes_ctr(data.cuda()[part], KEY[:key_bytes], IV)
        assert torch.equal(found.cpu(), ft.aes_ctr(data[part], KEY[:key_bytes], IV))


@pytest.mark.parametrize("mode", ops.LegacyMode)
def test_legacy_cipher(mode):
    def run(data):
        out = data.new_empty(100_000)
        ops.legacy_cipher(data, data[:16], mode, out)
        return out.cpu()

    data = torch.randint(256, (99_999,), dtype=torch.uint8)
    assert torch.equal(run(data.cuda()), run(data))
