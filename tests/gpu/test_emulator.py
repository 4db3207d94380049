"""What the emulator counts and catches, which other tests rely on."""

import pytest
import torch

import falkor_torch as ft
from falkor_torch import ops
from tests.emulator import EMULATED
from tests.emulator.counters import Traffic, last_launch_stream
from tests.inputs import random_streams, tensors

pytestmark = pytest.mark.skipif(not EMULATED, reason="about the emulator itself")


@pytest.fixture
def streams(rng):
    return [tensor.cuda() for tensor in tensors(random_streams(rng, 3))]


def test_a_kernel_is_one_launch_and_nothing_else(measure, streams):
    assert measure(lambda: ft.mask_sum(*streams, 1000)) == Traffic(launches=1)
    assert measure(lambda: [ft.mask_sum(*streams, 5) for _ in range(3)]) == Traffic(launches=3)


def test_copies_over_the_bus_are_counted(measure):
    on_host, on_gpu = torch.zeros(100), torch.zeros(7, dtype=torch.int64, device="cuda")
    assert measure(on_host.cuda) == Traffic(waits=1, copies_to_gpu=1, bytes_to_gpu=400)
    assert measure(on_gpu.cpu) == Traffic(waits=1, copies_to_host=1, bytes_to_host=56)
    assert measure(on_gpu[0].item) == Traffic(waits=1, copies_to_host=1, bytes_to_host=8)
    assert measure(lambda: on_gpu.clone() + 1) == Traffic()


def test_waits_are_counted(measure):
    on_gpu, pinned = torch.ones(5, device="cuda"), torch.zeros(5, pin_memory=True)
    assert measure(torch.cuda.synchronize).waits == 1
    assert measure(on_gpu.nonzero).waits == 1
    assert measure(lambda: on_gpu[on_gpu > 0]).waits == 1
    assert measure(lambda: torch.equal(on_gpu, on_gpu)).waits == 1
    assert measure(lambda: on_gpu.copy_(pinned, non_blocking=True)).waits == 0
    assert measure(lambda: pinned.copy_(on_gpu, non_blocking=True)).waits == 0
    assert measure(lambda: torch.zeros(5).copy_(on_gpu, non_blocking=True)).waits == 1


def test_a_launch_names_the_current_stream(streams):
    """Emulated work is done at once, so no result would show a wrong stream."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        ft.mask_sum(*streams, 5)
    assert last_launch_stream() == stream.cuda_stream != 0


def test_a_kernel_that_leaves_its_memory_fails(capfd):
    words = torch.zeros(4, dtype=torch.int64, device="cuda")
    beyond = torch._C._construct_storage_from_data_pointer(
        words.data_ptr() + 2**39, words.device, words.nbytes
    )
    with pytest.raises(RuntimeError, match="CUDA error"):
        ops.fold(words.new_empty(0).set_(beyond, 0, (4,)))
    assert "out of bounds" in capfd.readouterr().err
    assert ops.fold(words) == ops.fold(words.cpu())


def test_torchs_ops_refuse_to_mix_devices():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
