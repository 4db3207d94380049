"""Runs nvcc's real output under the real torch, with no GPU: `python -m tests.emulator --help`.

`runtime/` stands in for the CUDA runtime, `ptx/` translates our kernels for the host, and `aten.py`
runs torch's own CUDA ops on the CPU.
"""

import ctypes

# The process's own symbols, which include the runtime's if it was preloaded.
runtime = ctypes.CDLL(None)

EMULATED = hasattr(runtime, "emulator_counts")
