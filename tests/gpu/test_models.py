"""A model on a GPU goes through each interface, whatever state torch is in."""

import pickle

import pytest
import torch
from torch import nn

import falkor_torch as ft
from falkor_torch import mpc
from tests.gpu.settings import either_default_device, every_setting, last_gpu

pytest.importorskip("cryptography")

from falkor_torch.schemes.homomorphic import Averaging, LocalConsortium
from tests.aggregation.federation import Federation, sent


def model():
    return nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Linear(5, 2)).cuda()


def parameters():
    return {name: tensor.detach() for name, tensor in model().named_parameters()}


def assert_close(found, expected, atol=1e-6):
    torch.testing.assert_close(dict(found), dict(expected), atol=atol, rtol=0, check_device=False)


def aggregate(state, **options):
    federation = ft.LocalFederation(state, 3, min_clients=2, **options)
    return federation.aggregate((i, state, 2) for i in range(3))


@every_setting
@pytest.mark.parametrize("encoding", [ft.Encoding(), ft.Encoding.compact(bound=8, max_weight=2)])
def test_the_mean_is_on_the_models_device(setting, encoding):
    state = model().state_dict()
    mean = aggregate(state, encoding=encoding).mean
    torch.testing.assert_close(dict(mean), dict(state), atol=1e-3, rtol=0)


@every_setting
@pytest.mark.parametrize("names", ["privacy", "release", "privacy release"])
def test_noise_and_a_released_step(setting, names):
    privacy = ft.Privacy(clip_norm=100, noise_multiplier=1e-7)
    options = {name: {"privacy": privacy, "release": mpc.FedAvg()}[name] for name in names.split()}
    state = parameters() if "privacy" in options else model().state_dict()
    result = aggregate(state, updates="changes", **options)
    found = result.step if "release" in options else result.mean
    torch.testing.assert_close(dict(found), dict(state), atol=1e-3, rtol=0)


@every_setting
def test_adam_on_shares_and_in_the_clear(setting):
    state, plain = parameters(), mpc.PlainOptimizer(mpc.FedAdam())
    step = aggregate(state, updates="changes", release=mpc.FedAdam()).step
    torch.testing.assert_close(dict(step), plain.step(state), atol=1e-3, rtol=0)
    plain.load_state_dict(plain.state_dict())
    assert all(tensor.is_cuda for tensor in plain.step(state).values())


def test_a_model_over_several_devices():
    state = {
        "first": torch.randn(300).cuda(),
        "last": torch.randn(500).to(last_gpu()),
        "half": torch.randn(7).half().cuda(),
        "host": torch.arange(4),
    }
    assert_close(aggregate(state).mean, state)


@every_setting
@pytest.mark.parametrize("places", ["cpu cuda", "last cpu", "cuda:0 last"])
def test_funnels_on_different_devices_merge(setting, places):
    devices = places.replace("last", last_gpu()).split()
    state = model().state_dict()
    federation = Federation(state, device=devices[0])
    round_ = federation.job.round(0)
    root, branch = (ft.Funnel(round_, device=device) for device in devices)
    for funnel, client in zip((root, branch), federation.clients, strict=False):
        upload = client.mask(round_, state)
        assert pickle.loads(pickle.dumps(upload)) == upload
        funnel.add(upload)
        funnel.add(sent(upload))  # a repeat, which is now on the host
    root.merge(branch.close())
    assert_close(federation.open(root.close()).mean, state)


@either_default_device
@pytest.mark.parametrize("scheme", ["dhsa", "threshold_bfv", "mkhe_v1"])
def test_homomorphic_averaging(setting, scheme):
    state = model().state_dict()
    consortium = LocalConsortium(
        Averaging(scheme, state, clients=2, bound=8, max_weight=1, rounds=1)
    )
    assert_close(consortium.aggregate((i, state, 1) for i in range(2)).mean, state, atol=1e-2)


@pytest.fixture
def state_with_bfloat16():
    return {**model().state_dict(), "b": torch.ones(3, dtype=torch.bfloat16, device="cuda")}


@either_default_device
def test_a_flower_record(setting, state_with_bfloat16):
    pytest.importorskip("flwr")
    from falkor_torch.flower import arrays

    assert_close(arrays.to_state_dict(arrays.to_record(state_with_bfloat16)), state_with_bfloat16)


@either_default_device
def test_the_services_model(setting, state_with_bfloat16):
    for needed in ("aiohttp", "prometheus_client", "pydantic", "safetensors"):
        pytest.importorskip(needed)
    from tests.services.parties import write_model

    assert_close(write_model(state_with_bfloat16).state_dict(), state_with_bfloat16)
