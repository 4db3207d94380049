// The sum of one word from each lane of a warp.
#pragma once

#include <cub/warp/warp_reduce.cuh>

#include "aes/platform.h"

namespace falkor::kernels::cuda {

// Every lane calls it, and lane 0 gets the sum.
__device__ __forceinline__ uint64_t warp_sum(uint64_t word) {
  using Reduce = cub::WarpReduce<uint64_t>;
  Reduce::TempStorage unused;  // a whole warp reduces by shuffles alone
  return Reduce(unused).Sum(word);
}

}  // namespace falkor::kernels::cuda
