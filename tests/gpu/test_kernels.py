"""The CUDA ops against the CPU's. These need no `cryptography`."""

import pytest
import torch

import falkor_torch as ft
from falkor_torch import ops
from falkor_torch.encoding import Codec, Layout, sections
from falkor_torch.encoding.decoder import Decoder
from falkor_torch.encoding.encoder import Encoder
from tests import inputs
from tests.emulator import EMULATED
from tests.inputs import carrying_streams, random_rows, random_streams, tensors

SHAPES = [(0, 9), (3, 0), (1, 1), (33, 7), (100_000, 10), (5000, 499), (5000, 512), (300, 1024)]
SHAPES += [(1000, 2048), (1000, 10_302), (1, 600_000)]
# The emulated card has few processors, so far less work fills it.
SHAPES += [(20, 186_657), (3, 1_000_001)] if EMULATED else [(2000, 186_657), (3, 30_000_001)]


def on_gpu(values, device="cuda"):
    return [value.to(device) for value in values]


@pytest.mark.parametrize(("clients", "n"), SHAPES)
def test_mask_sum(rng, clients, n):
    streams = tensors(random_streams(rng, clients))
    for offset in (0, 2**40 + 1):
        found = ft.mask_sum(*on_gpu(streams), n, offset=offset)
        assert found.is_cuda
        assert torch.equal(found.cpu(), ft.mask_sum(*streams, n, offset=offset))
    assert torch.equal(ops.negated_mask_sum(*on_gpu(streams), n).cpu(), -ft.mask_sum(*streams, n))


@pytest.mark.parametrize("n", [23, 4611, 20_000, 1_000_000])
def test_carry_out_of_every_counter_byte(rng, n):
    streams = tensors(carrying_streams(rng, [1, 4, 5, 255, 256, 257, 2047, 2048, 2049]))
    assert torch.equal(ft.mask_sum(*on_gpu(streams), n).cpu(), ft.mask_sum(*streams, n))


@pytest.mark.skipif(EMULATED, reason="over 2^28 AES blocks take minutes on the emulator")
def test_more_than_four_gigabytes(rng):
    n, streams = 2**29 + 1001, tensors(random_streams(rng, 2))
    if torch.cuda.mem_get_info()[0] < 9 * n:
        pytest.skip("too little GPU memory")
    tail = ft.mask_sum(*on_gpu(streams), n)[-5000:]
    assert torch.equal(tail.cpu(), ft.mask_sum(*streams, 5000, offset=n - 5000))


def test_unaligned_inputs(rng):
    (flat,) = tensors([random_rows(rng, 1, 99)[0]])

    def masks(data):
        return ft.mask_sum(data[1:65].view(2, 32), data[67:].view(2, 16), 700)

    assert torch.equal(masks(flat.cuda()).cpu(), masks(flat))


@pytest.mark.parametrize(("clients", "salt"), [(0, 8), (1, 0), (77, 3), (300_000, 48), (5, 51)])
def test_derive_keys(rng, clients, salt):
    rows = tensors([random_rows(rng, clients, 48), random_rows(rng, clients, salt)])
    torch.testing.assert_close(
        on_gpu(ft.derive_keys(*on_gpu(rows)), "cpu"), [*ft.derive_keys(*rows)]
    )


def test_it_runs_on_the_current_stream(rng):
    (secrets,) = tensors([random_rows(rng, 50, 48)])
    source, late = secrets.cuda(), torch.zeros_like(secrets, device="cuda")
    ft.mask_sum(*ft.derive_keys(late, late), 1000)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # any other stream would still see zeros
        late.copy_(source)
        found = ft.mask_sum(*ft.derive_keys(late, late), 1000).cpu()
    assert torch.equal(found, ft.mask_sum(*ft.derive_keys(secrets, secrets), 1000))


def test_it_runs_on_the_inputs_device(rng):
    streams, last = tensors(random_streams(rng, 3)), torch.cuda.device_count() - 1
    found = ft.mask_sum(*on_gpu(streams, f"cuda:{last}"), 5000)
    assert (found.device.index, torch.cuda.current_device()) == (last, 0)
    assert torch.equal(found.cpu(), ft.mask_sum(*streams, 5000))
    with pytest.raises(ft.ArgumentError, match="one device"):
        ft.mask_sum(streams[0].cuda(), streams[1], 5)


def test_opcheck(rng):
    streams = on_gpu(tensors(random_streams(rng, 3)))
    (secrets,) = on_gpu(tensors([random_rows(rng, 3, 48)]))
    falkor = torch.ops.falkor
    for op, arguments in ((falkor.mask_sum, (*streams, 5)), (falkor.derive_keys, (secrets,) * 2)):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_a_gpu_encodes_the_same_words(rng):
    update = {**inputs.every_dtype((300, 7)), **inputs.every_memory_format()}
    update["large"] = torch.randn(3_000_001) * 1000
    moved = {name: tensor if name == "offset" else tensor.cuda() for name, tensor in update.items()}
    masks = tensors(random_streams(rng, 3))

    def mask(state):
        codec = Codec(Layout.of(update), ft.Encoding(), max_clients=10)
        return Encoder(
            codec, codec.layout.arrange(state), masks, codec.encoding.scaling(601, 10)
        ).whole()

    assert mask(moved).is_cuda
    assert torch.equal(mask(moved).cpu(), mask(update))
    moved["large"][2_000_000] = torch.nan
    with pytest.raises(ft.EncodingError, match="'large' holds nan"):
        mask(moved)


def test_fold():
    words, total = torch.randint(-(2**63), 2**63 - 1, (2, 1_000_003))
    gpu_total = total.cuda()
    assert ops.fold(words.cuda(), gpu_total, 2**39) == ops.fold(words, None, 2**39)
    assert torch.equal(gpu_total.cpu(), words + total)


@pytest.mark.parametrize("encoding", [ft.Encoding(), ft.Encoding.compact(bound=2048, max_weight=8)])
def test_masks_cancel_on_a_gpu_and_its_chunks_equal_the_cpus_whole(rng, monkeypatch, encoding):
    monkeypatch.setattr(sections, "SECTION_WORDS", 1000)
    update, masks = {"w": torch.arange(-5000.0, 5001) / 4}, tensors(random_streams(rng, 3))
    codec, scaling = Codec(Layout.of(update), encoding, 2), encoding.scaling(7, 2)
    chunks = dict(Encoder(codec, [update["w"].cuda()], masks, scaling).chunks(codec.sections))
    whole = Encoder(codec, [update["w"]], masks, scaling).whole()
    assert torch.equal(torch.cat(list(chunks.values())).cpu(), whole)

    def parts_of(section):
        share = ops.negated_mask_sum(*on_gpu(masks), section.length, section.start)
        return [section.of(whole).cuda(), share]

    decoder = Decoder(codec, clients=1)
    assert torch.equal(decoder.mean(codec.sections, parts_of)["w"], update["w"])
    assert decoder.weight == 7
