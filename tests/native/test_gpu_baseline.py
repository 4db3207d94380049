"""The benchmarks' GPU baselines are real AES, nvcc accepts them, and the code around them runs."""

import ctypes
import re
from types import SimpleNamespace

import pytest
import torch

import falkor_torch as ft
from benchmarks import gpu_baselines
from benchmarks.gpu_baselines import BASELINES, BYTEWISE, PAPER
from benchmarks.paper import contenders
from benchmarks.suites import cuda as suite
from falkor_torch._native.recipe import SOURCE_ROOT
from tests import oracle
from tests.inputs import carrying_streams, random_streams, tensors
from tests.native.driver import SHIM, WARNINGS
from tests.tools import cuobjdump, require, run, unavailable

pytestmark = pytest.mark.xdist_group("gpu_baselines")


@pytest.fixture(scope="module")
def host_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("baselines") / "host.so"
    flags = [*WARNINGS, "-fno-strict-aliasing", "-pthread", f"-I{SHIM}", f"-I{SOURCE_ROOT}"]
    sources = [*gpu_baselines.SOURCES, SHIM / "runtime.cpp"]
    run(require("g++"), *flags, "-shared", "-fPIC", "-x", "c++", *sources, "-o", path)
    library = gpu_baselines.load(path)
    library.start_card.restype = ctypes.c_void_p
    return library


@pytest.fixture
def shim_as_gpu(host_library, monkeypatch):
    """The baselines run on the shim, and our own kernels on the CPU."""
    stream, empty = SimpleNamespace(cuda_stream=host_library.start_card()), torch.empty
    monkeypatch.setattr(gpu_baselines, "library", lambda: host_library)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "H100")
    monkeypatch.setattr(torch.Tensor, "cuda", torch.Tensor.clone)
    monkeypatch.setattr(torch, "empty", lambda *a, **k: empty(*a, **k | {"device": "cpu"}))


@pytest.mark.parametrize("baseline", BASELINES, ids=lambda baseline: baseline.name)
def test_mask_sum_equals_openssl(shim_as_gpu, rng, baseline):
    for streams, n in [(random_streams(rng, 513), 5), (carrying_streams(rng, [1, 2]), 6)]:
        found = baseline.mask_sum(*tensors(streams), n)
        assert found.tolist() == oracle.mask_sum(*streams, n).tolist()


def test_the_keystream_equals_openssl(shim_as_gpu, rng):
    key, out = rng.bytes(32), torch.empty(16 * 2100, dtype=torch.uint8)
    gpu_baselines.fill_bytewise(out, key)
    assert out.numpy().tobytes() == oracle.keystream(key, bytes(16), len(out))


def test_a_baseline_that_differs_is_not_timed(shim_as_gpu, rng, monkeypatch):
    monkeypatch.setattr(ft, "mask_sum", ft.ops.negated_mask_sum)
    with pytest.raises(AssertionError, match="the paper's kernel differs"):
        PAPER.time(*tensors(random_streams(rng, 2)), 2, repeats=1)


def test_the_suite_runs_and_says_what_it_cut_short(shim_as_gpu, monkeypatch):
    targets = suite.SHAPES[suite.PAPER_SHAPE]
    shapes = {(3, 4): {PAPER: targets[PAPER], BYTEWISE._replace(most_words=1): targets[BYTEWISE]}}
    small = {"SHAPES": shapes, "PAPER_SHAPE": (3, 4), "_CPU_WORDS": 8, "_BASELINE_REPEATS": 1}
    small |= {"_SECRETS": 5, "_DRAWS": 64, "_CIPHER_BYTES": 64, "find_spec": lambda _: None}
    for name, value in small.items():
        monkeypatch.setattr(suite, name, value)
    rows = list(suite.run(quick=True))
    assert all(row.ratio > 0 for row in rows)
    assert {row.name: row.target for row in rows}.items() >= {
        ("mask_sum 3 x 4, H100 vs the paper's kernel", 2),
        ("mask_sum 3 x 4, H100 vs byte-wise AES, timed on 25% of the words", 25),
        ("mask_sum 3 x 4, H100 vs the goal", 1),
        ("mask_sum 3 x 4, H100 vs a CPU core, timed on 67% of the clients", None),
        ("random_, 64, H100 vs byte-wise AES", 20),
        ("uniform_, 64, H100 vs byte-wise AES", 20),
    }


def test_the_gpu_half_of_the_grid_runs_and_is_drawn(shim_as_gpu, rng, tmp_path):
    from benchmarks.paper.plots import draw

    streams = tensors(random_streams(rng, 4))
    timings = contenders.time_shape("cuda", *streams, 2, contenders.Effort(4, repeats=1))
    cell = {"clients": 4, "words": 2, "seconds": {}, "fraction": {}}
    for name, timing in timings.items():
        cell["seconds"][name], cell["fraction"][name] = timing
    assert [name for name, part in cell["fraction"].items() if part < 1] == [contenders.CORE]
    figures = {"device": "cuda", "machine": "", "training_seconds": [1, 1], "grid": [cell]}
    paths = draw(figures | {"study": [cell, cell | {"clients": 8}]}, tmp_path)
    assert sorted(paths) == sorted(tmp_path.glob("paper-cuda-*.png"))
    assert len(paths) == 4


def test_nvcc_builds_them_and_the_papers_kernel_is_fair(tmp_path):
    try:
        path = gpu_baselines.build(tmp_path, "sm_90")
    except ft.BuildError as error:
        unavailable(str(error))
    assert gpu_baselines.load(path).partial_rows(254_555) == 995
    kernels = cuobjdump("--dump-sass", path).split("Function : ")
    indexed, folded = (
        re.findall(r"/\*[0-9a-f]{4}\*/\s+(?:@\S+\s+)?(\w+)", code)
        for table in ("IndexedTable", "FoldedTable")
        for code in kernels
        if table in code.split()[0]
    )
    assert not {"STL", "LDL"} & {*indexed, *folded}  # the round keys stay in registers
    assert len(indexed) < 1700
    assert len(indexed) - len(folded) == pytest.approx(14 * 16, abs=30)  # an add for each look-up
