// Where a kernel runs. Each has an overload for both, and its pointers refer to that device's
// memory.
#pragma once

#include "aes/platform.h"

struct CUstream_st;

namespace falkor::kernels {

struct Cpu {
  int threads;
};

// Work is queued on `stream` of the current device, and may be unfinished when a kernel returns.
struct Gpu {
  CUstream_st* stream;
};

template <class T>
struct Span {
  T* data;
  size_t size;

  [[nodiscard]] T* begin() const { return data; }
  [[nodiscard]] T* end() const { return data + size; }
};

}  // namespace falkor::kernels
