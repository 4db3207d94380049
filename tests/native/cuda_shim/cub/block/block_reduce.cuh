// Stands in for the CUB class that the benchmarks' baselines use.
#pragma once

#include <cuda_runtime.h>

#include <numeric>

namespace cub {

template <class T, int kThreads>
class BlockReduce {
 public:
  struct TempStorage {
    T values[kThreads];
  };

  explicit BlockReduce(TempStorage& storage) : values_(storage.values) {}

  // As in CUB, only thread 0 gets the sum, and the storage is busy until the next barrier.
  T Sum(T value) {  // NOLINT(readability-identifier-naming)
    values_[threadIdx.x] = value;
    __syncthreads();
    return threadIdx.x == 0 ? std::accumulate(values_, values_ + kThreads, T{}) : value;
  }

 private:
  T* values_;
};

}  // namespace cub
