"""What can be learnt from the real CUDA library without a GPU."""

import re
from collections import Counter

import pytest

from falkor_torch import _native
from falkor_torch._native.build import EVERY_GPU, build
from tests.tools import cuobjdump, python, require_cuda_home

pytestmark = pytest.mark.xdist_group("nvcc")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    require_cuda_home()
    path = tmp_path_factory.mktemp("cuda") / "library.so"
    build(_native.CUDA, path, EVERY_GPU)
    return path


def test_it_has_code_for_every_generation(library):
    generations = set(re.findall(r"sm_(\d+)", cuobjdump("--list-elf", library)))
    assert generations >= {"75", "80", "90", "100", "120"}


def test_it_registers_the_ops_without_the_cpu_library(library):
    program = f"""
import torch, falkor_torch
torch.ops.load_library({str(library)!r})
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
for name in ("mask_sum", "derive_keys", "mask_update", "fold", "draw", "aes_ctr", "legacy_cipher"):
    print(has_kernel("falkor::" + name, "CUDA"), has_kernel("falkor::" + name, "CPU"))
"""
    assert set(python("-c", program).stdout.splitlines()) == {"True False"}


@pytest.fixture(scope="module")
def sm90_kernels(library):
    """Each kernel's instructions, as (address, opcode, operands)."""
    parts = cuobjdump("--dump-sass", "--gpu-architecture", "sm_90", library).split("Function : ")
    instruction = re.compile(r"/\*([0-9a-f]{4,5})\*/\s+(?:@!?U?P\d\s+)?([A-Z0-9_]+)([^;]*);")
    return {
        part.split()[0]: [(int(at, 16), op, rest) for at, op, rest in instruction.findall(part)]
        for part in parts[1:]
    }


def innermost_loop_with_most_loads(instructions):
    jumps = [(at, re.findall(r"0x(\w+)", rest)) for at, op, rest in instructions if op == "BRA"]
    loops = [(int(to[0], 16), at) for at, to in jumps if to and int(to[0], 16) < at]
    innermost = [
        a for a in loops if not any(a != b and a[0] <= b[0] <= b[1] <= a[1] for b in loops)
    ]
    bodies = [Counter(op for at, op, _ in instructions if a <= at <= b) for a, b in innermost]
    return max(bodies, key=lambda body: body["LDS"])


def test_no_aes_kernel_spills(sm90_kernels):
    kernels = {
        name: code
        for name, code in sm90_kernels.items()
        if re.search("mask_sum|draw_|xor_blocks", name)
    }
    assert len(kernels) == 10 + 22 + 1
    for name, code in kernels.items():
        assert not {"STL", "LDL"} & {op for _, op, _ in code}, name


@pytest.mark.parametrize(
    ("kernel", "look_ups", "most"),
    [("mask_sum_wideILi2ELi8E", 8 * 16, 375), ("mask_sum_narrowILi2E", 4 * 16 + 4, 230)],
)
def test_a_round_costs_what_the_design_counts_on(sm90_kernels, kernel, look_ups, most):
    (code,) = (code for name, code in sm90_kernels.items() if kernel in name)
    loop = innermost_loop_with_most_loads(code)
    assert loop["IDP"] == look_ups  # one dp4a is the whole address
    assert look_ups <= loop["LDS"] <= look_ups + 1
    assert loop.total() <= most


def test_encoding_fuses_no_multiply_with_an_add(sm90_kernels):
    opcodes = {op for name, code in sm90_kernels.items() if "encode" in name for _, op, _ in code}
    assert "DMUL" in opcodes
    assert "DFMA" not in opcodes
