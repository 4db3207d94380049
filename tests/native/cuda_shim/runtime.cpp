#include <cuda_runtime.h>
#include <pthread.h>
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <numeric>
#include <thread>
#include <vector>

namespace falkor::kernels::cuda {
uint4 shared_memory[size_t{256} * 1024 / sizeof(uint4)];  // NOLINT(misc-use-internal-linkage)
}

namespace {

constexpr size_t kSharedAddress = 1024;  // as on sm_90
constexpr size_t kSharedBytesWithoutAsking = size_t{48} * 1024;
constexpr uint32_t kMaxThreads = 1024;
constexpr int kGarbage = 0xa5;

struct Warp {
  pthread_barrier_t barrier;
  uint64_t values[warpSize];
};

pthread_barrier_t block_barrier;
Warp warps[kMaxThreads / warpSize];
size_t shared_bytes = 0;

std::map<const void*, size_t>& allowances() {
  static std::map<const void*, size_t> bytes_by_kernel;
  return bytes_by_kernel;
}

uint8_t* shared_start() { return reinterpret_cast<uint8_t*>(falkor::kernels::cuda::shared_memory); }

// Exactly the size that was asked for, so that AddressSanitizer sees an overrun.
void resize_shared_memory(size_t bytes) {
  shared_bytes = bytes;
  ASAN_POISON_MEMORY_REGION(shared_start(), sizeof falkor::kernels::cuda::shared_memory);
  ASAN_UNPOISON_MEMORY_REGION(shared_start(), bytes);
}

void run_thread(uint32_t thread, const std::function<void()>& body) {
  threadIdx.x = thread;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    if (thread == 0) std::memset(shared_start(), kGarbage, shared_bytes);
    __syncthreads();
    body();
    __syncthreads();
  }
}

}  // namespace

namespace shim {

cudaStream_t only_stream() { return reinterpret_cast<cudaStream_t>(&block_barrier); }

cudaError_t allow_shared_bytes(const void* kernel, size_t bytes) {
  if (bytes > shared_bytes_per_block) return cudaErrorInvalidValue;
  allowances()[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& body) {
  const size_t allowed = std::max(kSharedBytesWithoutAsking, allowances()[kernel]);
  if (config.stream != only_stream() || config.dynamicSmemBytes > allowed ||
      config.gridDim.x == 0 || config.blockDim.x == 0 || config.blockDim.x > kMaxThreads) {
    return cudaErrorInvalidValue;
  }
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  resize_shared_memory(config.dynamicSmemBytes);
  pthread_barrier_init(&block_barrier, nullptr, blockDim.x);
  for (Warp& warp : warps) pthread_barrier_init(&warp.barrier, nullptr, warpSize);

  std::vector<std::thread> threads;
  threads.reserve(blockDim.x);
  for (uint32_t thread = 0; thread < blockDim.x; ++thread) {
    threads.emplace_back(run_thread, thread, std::cref(body));
  }
  for (std::thread& thread : threads) thread.join();

  for (Warp& warp : warps) pthread_barrier_destroy(&warp.barrier);
  pthread_barrier_destroy(&block_barrier);
  return cudaSuccess;
}

uint64_t warp_sum(uint64_t value) {
  Warp& warp = warps[threadIdx.x / warpSize];
  const uint32_t lane = threadIdx.x % warpSize;
  warp.values[lane] = value;
  pthread_barrier_wait(&warp.barrier);
  // As in CUB, only lane 0 may rely on the result.
  const uint64_t sum =
      lane == 0 ? std::accumulate(warp.values, warp.values + warpSize, uint64_t{0}) : kGarbage;
  pthread_barrier_wait(&warp.barrier);
  return sum;
}

bool left_data_in_shared_memory(size_t first_byte) {
  return std::any_of(shared_start() + std::min(first_byte, shared_bytes),
                     shared_start() + shared_bytes, [](uint8_t byte) { return byte != 0; });
}

}  // namespace shim

// For callers that are not C++: sets up a small card, and returns its stream.
extern "C" cudaStream_t start_card() {
  shim::shared_bytes_per_block = kSharedBytesWithoutAsking;
  return shim::only_stream();
}

void __syncthreads() { pthread_barrier_wait(&block_barrier); }

size_t __cvta_generic_to_shared(const void* pointer) {
  return static_cast<const uint8_t*>(pointer) - shared_start() + kSharedAddress;
}

void* __cvta_shared_to_generic(size_t address) {
  if (address / 4 % warpSize != threadIdx.x % warpSize) std::abort();
  return shared_start() + (address - kSharedAddress);
}
