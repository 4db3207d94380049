import copy

import pytest
import torch

import falkor_torch as ft
from tests.aggregation.federation import vector
from tests.tools import in_a_fork


@pytest.fixture
def local():
    return ft.LocalFederation(vector(0), clients=1_000_000, min_clients=2)


def test_updates_stream_through_one_reused_tensor(local):
    model = vector(0)

    def updates():
        for index in (0, 5, 999_999):
            model["w"] += 1
            yield index, model, 10

    for expected in (2, 5):
        result = local.aggregate(updates())
        assert (result.mean["w"].item(), result.weight, result.clients) == (expected, 30, 3)


def test_a_diverged_client_raises_or_drops_out(local):
    updates = [(0, vector(1), 1), (7, vector(torch.nan), 1), (2, vector(3), 1)]
    with pytest.raises(ft.EncodingError, match="client 7: 'w' holds nan"):
        local.aggregate(updates)
    dropped = []
    result = local.aggregate(updates, on_error=lambda index, error: dropped.append(index))
    assert (result.mean["w"].item(), dropped) == (2, [7])


@pytest.mark.parametrize(
    ("updates", "error", "cause"),
    [
        ([], ft.ProtocolError, "min_clients 2"),
        ([(0, vector(1), 1)], ft.ProtocolError, "min_clients 2"),
        ([(0, vector(1), 1)] * 2, ft.ArgumentError, "client 0 appears twice"),
        ([(-1, vector(1), 1)], ft.ArgumentError, "index must be from 0 to 999,999"),
        ([vector(1)], ft.ArgumentError, r"\(index, state_dict, weight\)"),
    ],
)
def test_a_failed_round_does_not_block_the_next(local, updates, error, cause):
    with pytest.raises(error, match=cause):
        local.aggregate(updates)
    assert local.aggregate((i, vector(i), 1) for i in range(3)).mean["w"].item() == 1


def test_copies_and_forks_work_and_so_does_the_original(threads):
    update = {"w": torch.ones(300_000)}
    local = ft.LocalFederation(update, clients=2, min_clients=2)

    def run(federation):
        return federation.aggregate((i, update, 1) for i in range(2)).mean["w"][-1].item()

    assert (
        run(local) == run(copy.deepcopy(local)) == in_a_fork(lambda: run(local)) == run(local) == 1
    )
