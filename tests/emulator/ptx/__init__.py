"""Translates PTX, nvcc's portable assembly, to C++ with one statement for each instruction."""

from tests.emulator.ptx.modules import translate
from tests.emulator.ptx.operands import UnknownPtxError

__all__ = ["UnknownPtxError", "translate"]
