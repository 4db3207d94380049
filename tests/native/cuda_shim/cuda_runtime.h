// Stands in for CUDA, so that a host compiler and its sanitizers can run the real kernel sources.
// Each CUDA thread is a host thread, barriers are real, and blocks run one after another.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's own names
#define __global__
#define __device__
#define __host__
#define __shared__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct dim3 {
  dim3() = default;
  explicit dim3(uint32_t size) : x(size) {}
  uint32_t x = 1;
};

using cudaStream_t = struct CUstream_st*;
enum cudaError_t : uint8_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaFuncAttribute : uint8_t { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr : uint8_t {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes{};
  cudaStream_t stream{};
};

inline thread_local dim3 threadIdx, blockIdx;
inline dim3 gridDim, blockDim;
constexpr int warpSize = 32;

namespace shim {

inline uint32_t processors = 1, shared_bytes_per_block = 0;

// Work on any other stream fails.
cudaStream_t only_stream();
cudaError_t allow_shared_bytes(const void* kernel, size_t bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& body);
uint64_t warp_sum(uint64_t value);

// Whether the last block left anything but zeros in its shared memory, from `first_byte` on.
bool left_data_in_shared_memory(size_t first_byte);

}  // namespace shim

void __syncthreads();
size_t __cvta_generic_to_shared(const void* pointer);
// Aborts unless the address is in the calling lane's own bank.
void* __cvta_shared_to_generic(size_t address);

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t order) {
  const uint64_t bytes = (uint64_t{high} << 32) | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= ((bytes >> (8 * ((order >> (4 * i)) & 7))) & 255) << (8 * i);
  return result;
}

inline uint32_t __dp4a(uint32_t a, uint32_t b, uint32_t sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += ((a >> shift) & 255) * ((b >> shift) & 255);
  return sum;
}

inline uint64_t min(uint64_t a, uint64_t b) { return a < b ? a : b; }

template <class Word>
void atomicAdd(Word* word, uint64_t value) {
  __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}

template <class Word>
void atomicOr(Word* word, Word value) {
  __atomic_fetch_or(word, value, __ATOMIC_RELAXED);
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t /*error*/) { return "invalid argument"; }

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  const bool count = attribute == cudaDevAttrMultiProcessorCount;
  *value = static_cast<int>(count ? shim::processors : shim::shared_bytes_per_block);
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  std::memset(data, value, bytes);
  return stream == shim::only_stream() ? cudaSuccess : cudaErrorInvalidValue;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute /*attribute*/, int bytes) {
  return shim::allow_shared_bytes(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel* kernel,
                               Arguments... arguments) {
  return shim::launch(*config, reinterpret_cast<const void*>(kernel),
                      [=] { kernel(arguments...); });
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
