"""Ranges of tensors in memory, in safetensors files, and in a mapped file."""

import copy
import io
import json
import mmap
import pickle

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import falkor_torch as ft
from falkor_torch.encoding import tensors_of
from falkor_torch.storage import blobs
from falkor_torch.tensors import mapped, numbers_of, whole
from tests import oracle
from tests.services.parties import write_model


@given(st.lists(st.integers(1, 5), max_size=4), st.booleans(), st.data())
def test_any_range_of_any_strides(shape, is_complex, data):
    tensor = torch.randn(shape, dtype=torch.complex64 if is_complex else torch.float32).conj()
    tensor = tensor.permute(data.draw(st.permutations(range(len(shape)))))
    numbers = oracle.numbers(tensor)
    start = data.draw(st.integers(0, len(numbers) - 1))
    stop = data.draw(st.integers(start + 1, len(numbers)))
    assert numbers_of(tensor, start, stop).tolist() == numbers[start:stop]


def save_shards(folder, state, index=True):
    folder.mkdir()
    homes = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(state)}
    for shard in set(homes.values()):
        own = {name: state[name] for name in state if homes[name] == shard}
        safetensors.torch.save_file(own, folder / shard, {"format": "pt"})
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def model():
    dtypes = (
        torch.float64,
        torch.float16,
        torch.bfloat16,
        torch.float8_e4m3fn,
        torch.int8,
        torch.bool,
    )
    state = {str(dtype): (torch.randn(3, 5) * 4).to(dtype) for dtype in dtypes}
    return state | {"empty": torch.empty(0, 2), "scalar": torch.tensor(7)}


@pytest.mark.parametrize("index", [True, False])
def test_a_folder_of_shards_is_a_model_an_update_and_a_template(tmp_path, index):
    states = [model() for _ in range(3)]
    start, *updates = (save_shards(tmp_path / str(n), s, index) for n, s in enumerate(states))
    (start / "._model-0.safetensors").write_text("what macOS leaves behind")
    if index:
        safetensors.torch.save_file(states[0], start / "consolidated.safetensors")
        (start / "consolidated.safetensors.index.json").write_text("{}")
    federation = ft.LocalFederation(start, 2, min_clients=2)
    result = federation.aggregate([(0, updates[0], 1), (1, str(updates[1]), 2)], model=start)
    oracle.assert_is_mean(result.mean, states[1:], [1, 2])
    job = federation.job
    assert job.round(0, model=start).model_hash == job.round(0, model=states[0]).model_hash


def test_a_folder_that_is_no_model_names_the_cause(tmp_path):
    folder = save_shards(tmp_path / "model", model())
    index, shard = folder / "model.safetensors.index.json", folder / "model-0.safetensors"

    def refusal():
        with pytest.raises(ft.EncodingError) as caught:
            tensors_of(folder)
        return str(caught.value)

    shard.rename(folder / "away")
    assert "model-0.safetensors: No such file" in refusal()
    shard.write_bytes((folder / "away").read_bytes()[:-1])
    assert "model-0.safetensors is not a safetensors file" in refusal()
    (folder / "away").rename(shard)
    index.write_text(json.dumps({"weight_map": {"lost": shard.name}}))
    assert "lists 'lost', which no shard has" in refusal()
    stale = folder / "model.safetensors"
    stale.touch()
    assert "seem to be of two models" in refusal()
    index.write_text("[]")
    assert "has no weight_map" in refusal()
    index.unlink()
    assert "seem to be of two models" in refusal()
    stale = stale.rename(folder / "model-00001-of-00003.safetensors")
    assert "only 1 of the 3 shards" in refusal()
    stale.unlink()
    shard.write_bytes((folder / "model-1.safetensors").read_bytes())
    assert "is in both" in refusal()
    for each in folder.iterdir():
        each.unlink()
    assert "has no .safetensors file" in refusal()


@pytest.fixture
def in_a_file(monkeypatch):
    """Return a module, and the file of another of its kind."""
    monkeypatch.setattr(blobs, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(mapped, "_BLOCK_BYTES", 5000)
    monkeypatch.setattr(mapped, "_SPAN_BYTES", mmap.PAGESIZE)

    def module():
        layers = torch.nn.Conv2d(16, 32, 3), torch.nn.BatchNorm2d(32), torch.nn.Linear(99, 77)
        return torch.nn.Sequential(*layers).to(memory_format=torch.channels_last)

    state = module().state_dict()
    return module(), state, write_model(state)


@pytest.mark.parametrize("assign", [False, True])
def test_a_mapped_model_loads_and_trains(in_a_file, assign):
    module, state, file = in_a_file
    module.load_state_dict(file.state_dict(), assign=assign)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    module[2](torch.ones(99)).sum().backward()
    torch.optim.SGD(module.parameters(), lr=1).step()
    torch.testing.assert_close(module[2].bias.data, state["2.bias"] - 1)
    assert torch.equal(whole(file.snapshot["2.bias"]), state["2.bias"])


def test_what_is_written_to_a_mapped_tensor_stays(in_a_file):
    module, state, file = in_a_file
    changed = file.state_dict()
    changed["2.weight"].numpy()[40] = state["2.weight"][40] = 5
    changed["0.bias"] += 1
    state["0.bias"] += 1
    for _ in range(2):
        module.load_state_dict(changed)
        torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close(write_model(changed).state_dict(), state, rtol=0, atol=0)


def test_a_mapped_model_is_saved_and_copied_as_plain_tensors(in_a_file):
    _, state, file = in_a_file
    saved, found = io.BytesIO(), file.state_dict()
    torch.save(found, saved)
    for each in (
        torch.load(io.BytesIO(saved.getvalue()), weights_only=True),
        safetensors.torch.load(safetensors.torch.save(found)),
        copy.deepcopy(found),
        pickle.loads(pickle.dumps(dict(file.snapshot))),
        {name: tensor + 0 for name, tensor in found.items()},
    ):
        assert {type(tensor) for tensor in each.values()} == {torch.Tensor}
        torch.testing.assert_close(dict(each), dict(state), rtol=0, atol=0)


def test_a_mapped_tensor_acts_as_any_other(in_a_file):
    class Other(torch.Tensor):
        pass

    found = in_a_file[2].state_dict()
    bias = found["0.bias"].requires_grad_()
    assert f"{found['1.num_batches_tracked']:.1f}" == "0.0"
    assert copy.deepcopy(bias).requires_grad
    assert pickle.loads(pickle.dumps(bias)).requires_grad
    assert type(torch.cat([bias, torch.ones(1).as_subclass(Other)])) is Other


def test_a_temporary_folder_that_cannot_be_used_names_the_cure(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "nowhere"))
    with pytest.raises(ft.StoreError, match=r"nowhere: No such file.*set TMPDIR"):
        blobs.scratch(10**9)
