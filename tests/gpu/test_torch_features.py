"""The generator and the ops on a GPU, among the rest of torch and its libraries."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data

import falkor_torch as ft
from falkor_torch import torchcsprng
from tests.gpu.settings import SETTINGS, either_default_device, every_setting, last_gpu
from tests.inputs import random_streams, tensors

# Each takes a generator and a device.
DRAWS = [
    lambda g, d: torch.randn(33, generator=g, device=d),
    lambda g, d: torch.rand(33, generator=g, device=d),
    lambda g, d: torch.randint(9, (33,), generator=g, device=d),
    lambda g, d: torch.normal(0, 1.0, (33,), generator=g, device=d),
    lambda g, d: torch.randperm(33, generator=g, device=d),
    lambda g, d: nn.init.kaiming_uniform_(nn.Parameter(torch.empty(4, 4, device=d)), generator=g),
    lambda g, d: nn.init.trunc_normal_(torch.empty(9, device=d), generator=g),
    lambda g, d: torch.empty(9, dtype=torch.complex64, device=d).normal_(generator=g),
    lambda g, d: torch.ops.aten.normal_(torch.empty(9, device=d), generator=g),
    lambda g, d: torch.empty(9, device=d).bernoulli_(torch.full((9,), 0.5).cpu(), generator=g),
    lambda g, d: torch.normal(torch.zeros(9, device=d), torch.tensor(1.0).cpu(), generator=g),
]


@every_setting
def test_factories_and_initialisers(setting):
    for draw in DRAWS:
        expected = draw(ft.seeded_generator(1), "cpu")
        for device in ("cuda", last_gpu()):
            torch.testing.assert_close(draw(ft.seeded_generator(1), device).cpu(), expected)


@every_setting
def test_shuffling_and_splitting_data(setting):
    batches = data.DataLoader(range(10), shuffle=True, generator=ft.secure_generator())
    assert sorted(map(int, batches)) == list(range(10))
    first, second = data.random_split(range(10), [5, 5], generator=ft.secure_generator())
    assert sorted([*first, *second]) == list(range(10))


@every_setting
@pytest.mark.parametrize("mode", ["ecb", "ctr"])
def test_torchcsprng(setting, mode):
    assert torchcsprng.supports_cuda()
    generator = torchcsprng.create_random_device_generator()
    key = torch.empty(16, dtype=torch.uint8, device="cuda").random_(0, 256, generator=generator)
    plain = torch.rand(5, 8, device="cuda", generator=torchcsprng.create_const_generator(key)).t()
    hidden = torchcsprng.encrypt(plain, torch.empty(40, device="cuda"), key, "aes128", mode)
    found = torchcsprng.decrypt(hidden, torch.empty_like(plain), key, "aes128", mode)
    assert torch.equal(found, plain)


@either_default_device
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_opacus_in_secure_mode(setting):
    opacus = pytest.importorskip("opacus")
    pytest.importorskip("torchcsprng")  # which only an install provides
    linear = nn.Linear(4, 2).cuda()
    before = linear.weight.detach().clone()
    model, optimizer, batches = opacus.PrivacyEngine(secure_mode=True).make_private(
        module=linear,
        optimizer=torch.optim.SGD(linear.parameters(), lr=0.1, foreach=False),
        data_loader=data.DataLoader(data.TensorDataset(torch.randn(20, 4).cpu()), batch_size=20),
        noise_multiplier=1,
        max_grad_norm=1,
    )
    for (batch,) in batches:
        optimizer.zero_grad()
        model(batch.cuda()).sum().backward()
        optimizer.step()
    assert not torch.equal(linear.weight, before)


@pytest.fixture
def streams(rng):
    return tensors(random_streams(rng, 2))


def test_compile(streams):
    compiled = torch.compile(lambda *s: ft.mask_sum(*s, 9), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*(s.cuda() for s in streams)).cpu(), ft.mask_sum(*streams, 9))


@pytest.fixture
def distributed():
    pytest.importorskip("cryptography")
    from falkor_torch import distributed

    return distributed


@every_setting
def test_workers_with_no_process_group(setting, distributed, streams):
    with distributed.workers("cuda", secret=bytes(16)) as mask_sum:
        assert torch.equal(mask_sum(*streams, 9), ft.mask_sum(*streams, 9))


# With CUDA as the default device, distributed.mask_sum compares tensors on two devices and raises.
@pytest.mark.parametrize("setting", [s for s in SETTINGS if s != "default_cuda"], indirect=True)
def test_a_process_group(setting, distributed, streams, tmp_path):
    streams = [tensor.cuda() for tensor in streams]
    expected = ft.mask_sum(*streams, 9)
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        assert torch.equal(distributed.mask_sum(*streams, 9), expected)
        with distributed.workers("cuda", secret=bytes(16)) as mask_sum:
            assert torch.equal(mask_sum(*streams, 9), expected)
    finally:
        dist.destroy_process_group()
