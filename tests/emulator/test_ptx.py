"""The translator refuses what it does not know. tests/gpu checks the rest against the CPU."""

import re

import pytest

from tests.emulator.build import RUNTIME
from tests.emulator.ptx import UnknownPtxError, translate
from tests.emulator.ptx.instructions import statement
from tests.tools import require, run

MODULE = """
.version 9.0
.target sm_90
.visible .entry kernel(
.param .u64 kernel_param_0
)
{
.reg .b32 %r<3>;
BODY
ret;
}
"""


@pytest.mark.parametrize(
    ("line", "culprit"),
    [
        ("popc.b32 %r1, %r2;", "popc.b32 %r1, %r2"),
        ("add.sat.s32 %r1, %r2, 1;", "add.sat.s32"),
        ("add.rz.f32 %r1, %r2, %r2;", "add.rz.f32"),
        ("cvt.rzi.s32.f32 %r1, %r2;", "cvt.rzi.s32.f32"),
        ("ld.u32 %r1, [%r2];", "ld.u32"),
        ("bar.sync 0, 64;", "bar.sync 0, 64"),
        ("shfl.sync.down.b32 %r1|%r0, %r2, 1, 31, -1;", "%r1|%r0"),
        ("mov.u32 %r1, %tid.y;", "%tid.y"),
        (".shared .align 4 .b8 tile[64];", ".shared"),
    ],
)
def test_an_unknown_statement_is_refused_by_name(line, culprit):
    assert "kernel" in translate(MODULE.replace("BODY", "add.s32 %r1, %r2, 1;"))
    with pytest.raises(UnknownPtxError, match=re.escape(culprit)):
        translate(MODULE.replace("BODY", line))


def test_a_function_that_was_not_inlined_is_refused():
    with pytest.raises(UnknownPtxError, match="helper"):
        translate(".func helper()\n{\nret;\n}\n" + MODULE.replace("BODY", ""))


NAN = "0d7FF8000000000000"
CORNERS = {
    "shl.b32 1, 32": 0,
    "shr.s32 -8, 99": -1,
    "mul.hi.s32 -1, 2": -1,
    "mul.hi.u64 -1, -1": -2,
    "mad.wide.s32 -2, 3, 1": -5,
    "mul.wide.u32 -1, 2": 2**33 - 2,
    "div.s32 -7, 2": -3,
    "min.s32 -1, 1": -1,
    "bfe.u64 -1, 0, 64": -1,
    "bfi.b64 0xab, -1, 8, 8": -0x5401,
    "shf.r.wrap.b32 0x10, 1, 36": 0x10000001,
    "prmt.b32 0x8001, 0, 0x2190": 0x80FF01,
    "fma.rn.f32 0f3F800001, 0f3F800001, 0fBF800002": 0x28800000,
    "cvt.rni.s64.f32 0f40200000": 2,
    f"cvt.rzi.s64.f64 {NAN}": -(2**63),
    f"setp.ne.f64 {NAN}, {NAN}": 0,
    f"setp.ltu.f64 {NAN}, {NAN}": 1,
}


def test_corners_where_ptx_differs_from_plain_cpp(tmp_path):
    lines = ['#include <cstdio>\n#include "arithmetic.h"\nusing namespace emulator;\nint main() {']
    for corner in CORNERS:
        opcode, *operands = corner.replace(",", "").split()
        code = statement(opcode, ["out", *operands])
        lines.append(f'{{ int64_t ptx_out; {code} std::printf("%ld ", ptx_out); }}')
    (tmp_path / "main.cpp").write_text("\n".join([*lines, "}"]))
    run(require("g++"), "-w", f"-I{RUNTIME}", "main.cpp", cwd=tmp_path)
    found = map(int, run(tmp_path / "a.out").stdout.split())
    assert dict(zip(CORNERS, found, strict=True)) == CORNERS
