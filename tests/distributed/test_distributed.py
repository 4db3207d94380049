import re
import shutil

import numpy as np
import pytest
import torch

import falkor_torch as ft
from falkor_torch import distributed
from falkor_torch.distributed import links, parts
from tests import oracle
from tests.inputs import random_streams, tensors
from tests.tools import ROOT, python


def torchrun(group, *cases, ranks=2):
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node"
    program = "-m", "tests.distributed.ranks", group, *cases
    done = python(*launch.split(), str(ranks), *program, GLOO_SOCKET_IFNAME="lo")
    assert re.findall(r"^\w+$", done.stdout, re.MULTILINE) == list(cases)


def test_workers_under_torchrun():
    torchrun("no-group", "a_long_lived_server")


def test_in_a_program_with_its_own_group():
    torchrun(
        "own-group",
        "the_collective",
        "nothing_crosses_in_the_clear",
        "a_replayed_part_is_refused",
        "a_worker_falls_silent",
        "idle_for_longer_than_the_timeout",
        "different_secrets",
        "a_worker_dies_in_a_sum",
    )


def test_a_long_sum_goes_in_pieces():
    torchrun("own-group", "scratch_is_bounded", "several_pieces", "beyond_two_to_the_32", ranks=3)


def test_a_part_opens_only_in_its_own_place(rng, monkeypatch):
    monkeypatch.setattr(parts, "PIECE_WORDS", 10_000)
    key, streams = rng.bytes(32), tensors(random_streams(rng, 2))
    first, second = parts.pieces(20_000, 2)
    sealed = links.seal(first.part(1, *streams), first.key(1, key))
    total = torch.zeros(20_000, dtype=torch.int64)
    for piece, rank, sum_key in ((second, 1, key), (first, 0, key), (first, 1, rng.bytes(32))):
        with pytest.raises(ft.ProtocolError, match="was damaged"):
            piece.add_sealed(total, rank, sealed, sum_key)
    assert not total.any()
    first.add_sealed(total, 1, sealed, key)
    assert torch.equal(total[5000:10_000], ft.mask_sum(*streams, 5000, offset=5000))


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])  # the second counts as another device
def test_without_torchrun_one_process_works_alone(rng, monkeypatch, device):
    monkeypatch.setattr(parts, "PIECE_WORDS", 5001)
    streams, n = random_streams(rng, 3), 12_000
    with distributed.workers(device, secret=bytes(16)) as mask_sum:
        np.testing.assert_array_equal(mask_sum(*tensors(streams), n), oracle.mask_sum(*streams, n))
    with pytest.raises(ft.ArgumentError, match="init_process_group"):
        distributed.mask_sum(*tensors(streams), 9)


@pytest.mark.parametrize("secret", [b"", b"short", "text of a good length", None])
def test_a_weak_secret_is_refused(secret):
    with pytest.raises(ft.ArgumentError, match="secret must"), distributed.workers(secret=secret):
        pass


def test_the_code_in_the_docs_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/stored/v1/job", "job")
    shutil.copy(ROOT / "tests/stored/v1/server-0", "server.key")
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/distributed.md").read_text(), re.S)
    exec(code, names := {})
    assert names["server"].index == 0
