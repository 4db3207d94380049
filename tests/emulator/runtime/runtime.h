// What the parts of the runtime share. Python preloads it, so its functions take the place of
// libcudart's. Any other call reaches the real one, which fails for want of a driver.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstddef>

#include "kernel.h"

namespace emulator {

// Two small H100s. With few processors, small inputs already make a kernel's threads loop.
constexpr int kDevices = 2;
constexpr int kProcessors = 4;
constexpr uint32_t kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = size_t{227} * 1024;
constexpr size_t kMemoryBytes = size_t{2} << 30;

// Fills fresh memory, so that nothing can count on zeros.
constexpr int kGarbage = 0xa5;

// As in counters.py.
struct Counts {
  std::atomic<uint64_t> launches;
  std::atomic<uint64_t> waits;
  std::atomic<uint64_t> copies_to_gpu;
  std::atomic<uint64_t> bytes_to_gpu;
  std::atomic<uint64_t> copies_to_host;
  std::atomic<uint64_t> bytes_to_host;
};

extern "C" Counts emulator_counts;

int current_device();

// Says why on stderr, which pytest shows with the failure, and sets the last error.
cudaError_t refuse(cudaError_t error, const char* why);

bool is_capturing(cudaStream_t stream);
int device_of(cudaStream_t stream);

// Forgets the allocation that at_global saw last, which may have been freed since.
void forget_last_allocation();

// Returns false if the kernel faults. One grid runs at a time.
bool run_grid(Kernel kernel, void** arguments, const cudaLaunchConfig_t& config);

}  // namespace emulator
