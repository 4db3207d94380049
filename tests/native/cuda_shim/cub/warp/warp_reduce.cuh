// Stands in for the CUB class that the kernels use.
#pragma once

#include <cuda_runtime.h>

namespace cub {

template <class T>
struct WarpReduce {
  struct TempStorage {};

  explicit WarpReduce(TempStorage& /*storage*/) {}

  T Sum(T value) { return shim::warp_sum(value); }  // NOLINT(readability-identifier-naming)
};

}  // namespace cub
