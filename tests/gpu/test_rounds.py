import pytest
import torch

import falkor_torch as ft
from tests.inputs import every_dtype, every_memory_format

pytest.importorskip("cryptography")

from tests import oracle
from tests.aggregation.federation import Federation


def on_gpu(update):
    return {name: tensor.cuda() for name, tensor in update.items()}


def test_a_round_that_stays_on_the_gpu():
    updates = [every_dtype() for _ in range(3)]
    federation = ft.LocalFederation(on_gpu(updates[0]), 3, min_clients=2)
    mean = federation.aggregate((i, on_gpu(updates[i]), i + 1) for i in range(3)).mean
    assert all(tensor.is_cuda for tensor in mean.values())
    oracle.assert_is_mean({name: t.cpu() for name, t in mean.items()}, updates, [1, 2, 3])


def test_a_compact_round_on_the_gpu():
    updates = [{**every_dtype(), **every_memory_format()} for _ in range(3)]
    encoding = ft.Encoding.compact(bound=8, max_weight=3)
    federation = ft.LocalFederation(on_gpu(updates[0]), 3, min_clients=2, encoding=encoding)
    mixed = [on_gpu(updates[0]), {**updates[1], "transposed": updates[1]["transposed"].cuda()}]
    mean = federation.aggregate((i, u, i + 1) for i, u in enumerate([*mixed, updates[2]])).mean
    on_cpu = {name: tensor.cpu() for name, tensor in mean.items()}
    oracle.assert_is_mean(on_cpu, updates, [1, 2, 3], encoding.scale_bits(3))


@pytest.mark.parametrize("server_device", ["cpu", "cuda"])
def test_parties_may_use_different_devices(server_device):
    updates = [{"w": torch.randn(5000)} for _ in range(2)]
    federation = Federation(updates[0], device=server_device)
    assert federation.clients[0].mask(federation.job.round(0), on_gpu(updates[0])).words.is_cuda
    uploads = federation.uploads(0, [on_gpu(updates[0]), updates[1]])
    oracle.assert_is_mean(federation.open(federation.total(uploads)).mean, updates, [1, 1])


@pytest.mark.parametrize("encoding", [ft.Encoding(), ft.Encoding.compact(bound=1, max_weight=1)])
@pytest.mark.parametrize("model_device", ["cpu", "cuda"])
def test_the_rounds_model_is_taken_off_on_the_gpu(encoding, model_device):
    start = {"w": torch.randn(501) * 50, "h": torch.randn(3, 5).half(), "n": torch.tensor(1)}
    ends = [{**start, "w": start["w"] + torch.rand(501), "n": torch.tensor(3)} for _ in range(2)]
    federation = ft.LocalFederation(on_gpu(start), 2, min_clients=2, encoding=encoding)
    model = {name: tensor.to(model_device) for name, tensor in start.items()}
    mean = federation.aggregate(((i, on_gpu(ends[i]), 1) for i in range(2)), model=model).mean
    expected = {**ends[0], "w": (ends[0]["w"] + ends[1]["w"]) / 2}
    torch.testing.assert_close({name: tensor.cpu() for name, tensor in mean.items()}, expected)
