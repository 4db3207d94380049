// The cards' properties, and each host thread's current device and last error.
#include <cstdio>
#include <utility>

#include "runtime.h"

namespace emulator {
namespace {

thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;

}  // namespace

int current_device() { return current; }

cudaError_t refuse(cudaError_t error, const char* why) {
  std::fprintf(stderr, "emulator: %s\n", why);
  return last_error = error;
}

extern "C" {

Counts emulator_counts;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return refuse(cudaErrorInvalidDevice, "no such device");
  current = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {};
  std::snprintf(properties->name, sizeof properties->name, "Emulated GPU");
  properties->major = 9;
  properties->multiProcessorCount = kProcessors;
  properties->totalGlobalMem = kMemoryBytes;
  properties->warpSize = kWarpSize;
  properties->maxThreadsPerBlock = kMaxThreads;
  properties->maxThreadsPerMultiProcessor = 2 * kMaxThreads;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount: *value = kProcessors; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = kMaxSharedBytes; break;
    default: return refuse(cudaErrorNotSupported, "this device attribute is not emulated");
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int /*device*/, int /*peer*/) {
  *can = 0;
  return cudaSuccess;
}

// torch takes these two from the driver, which is why the runtime is named libcuda.so.1.
// NOLINTBEGIN(readability-identifier-naming)
int cuDevicePrimaryCtxGetState(int /*device*/, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = &current;
  return 0;
}
// NOLINTEND(readability-identifier-naming)

}  // extern "C"

}  // namespace emulator
