"""The benchmarks' byte-wise kernel is real AES, and nvcc accepts it."""

import falkor_torch as ft
from benchmarks import bytewise_aes
from falkor_torch._native.recipe import SOURCE_ROOT
from tests import oracle
from tests.native.driver import SHIM
from tests.tools import require, run, unavailable

MAIN = """
#include <cuda_runtime.h>
#include <cstdio>
extern "C" void keystream(const uint8_t*, uint4*, size_t, cudaStream_t);
int main(int, char** arguments) {
  static uint4 out[300];
  keystream(reinterpret_cast<uint8_t*>(arguments[1]), out, 300, shim::only_stream());
  for (size_t i = 0; i < sizeof out; ++i) std::printf("%02x", reinterpret_cast<uint8_t*>(out)[i]);
}
"""


def test_it_equals_openssl_on_the_host(tmp_path):
    key, program = "a key of thirty-two ASCII bytes.", tmp_path / "baseline"
    (tmp_path / "main.cpp").write_text(MAIN)
    sources = [bytewise_aes.SOURCE, SHIM / "runtime.cpp", tmp_path / "main.cpp"]
    flags = ["-std=c++17", "-fno-strict-aliasing", "-pthread", f"-I{SHIM}", f"-I{SOURCE_ROOT}"]
    run(require("g++"), *flags, "-x", "c++", *sources, "-o", program)
    assert run(program, key).stdout == oracle.keystream(key.encode(), bytes(16), 4800).hex()


def test_it_compiles_for_a_gpu():
    try:
        assert bytewise_aes.library("sm_90").keystream
    except ft.BuildError as error:
        unavailable(str(error))
