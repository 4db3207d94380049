import re
import shutil

import numpy as np
import pytest

import falkor_torch as ft
from falkor_torch import distributed
from tests import oracle
from tests.inputs import random_streams, tensors
from tests.tools import ROOT, python


def torchrun(group, *cases):
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    program = "-m", "tests.distributed.ranks", group, *cases
    done = python(*launch.split(), *program, GLOO_SOCKET_IFNAME="lo")
    assert re.findall(r"^\w+$", done.stdout, re.MULTILINE) == list(cases)


def test_workers_under_torchrun():
    torchrun("no-group", "a_long_lived_server")


def test_in_a_program_with_its_own_group():
    torchrun(
        "own-group",
        "the_collective",
        "nothing_crosses_in_the_clear",
        "idle_for_longer_than_the_timeout",
        "different_secrets",
        "a_worker_dies_in_a_sum",
    )


def test_without_torchrun_one_process_works_alone(rng):
    streams = random_streams(rng, 3)
    with distributed.workers(secret=bytes(16)) as mask_sum:
        np.testing.assert_array_equal(mask_sum(*tensors(streams), 9), oracle.mask_sum(*streams, 9))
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
