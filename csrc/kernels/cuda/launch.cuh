// Starts kernels on the current device. There is no <<< >>> here or elsewhere, so that a host
// compiler can build these sources against a stand-in for the runtime.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "kernels/device.h"

namespace falkor::kernels::cuda {

// NOLINTNEXTLINE(readability-redundant-declaration): CUDA's way to name dynamic shared memory
extern __shared__ uint4 shared_memory[];

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or torch would report it again, from a call of its own
  throw std::runtime_error(std::string("CUDA error in falkor_torch: ") +
                           cudaGetErrorString(status));
}

inline uint32_t device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

struct Grid {
  uint32_t blocks;
  uint32_t threads;
  uint32_t shared_bytes;
};

template <class... Parameters, class... Arguments>
void launch(Gpu gpu, Grid grid, void (*kernel)(Parameters...), Arguments... arguments) {
  if (grid.shared_bytes > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(grid.shared_bytes)));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = gpu.stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// A grid whose threads stride over `n` items, from first_item() in steps of item_stride().
inline Grid strided_grid(size_t n, uint32_t shared_bytes = 0) {
  constexpr uint32_t kThreads = 256, kBlocksPerProcessor = 8;
  const uint32_t resident = kBlocksPerProcessor * device_attribute(cudaDevAttrMultiProcessorCount);
  return {static_cast<uint32_t>(std::clamp<uint64_t>(ceil_div(n, kThreads), 1, resident)), kThreads,
          shared_bytes};
}

__device__ __forceinline__ size_t first_item() {
  return (size_t{blockIdx.x} * blockDim.x) + threadIdx.x;
}

__device__ __forceinline__ size_t item_stride() { return size_t{gridDim.x} * blockDim.x; }

// Addition mod 2^64 commutes, so the result does not depend on the order of arrival.
__device__ __forceinline__ void atomic_add(uint64_t* word, uint64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(word), value);
}

}  // namespace falkor::kernels::cuda
