// Finds the translation of each kernel by its name, and refuses a launch that a GPU would refuse.
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "runtime.h"

namespace emulator {
namespace {

constexpr size_t kSharedBytesWithoutAsking = size_t{48} * 1024;

struct Registry {
  std::mutex lock;
  std::unordered_map<const void*, const char*> names;
  std::map<std::pair<int, const void*>, size_t> shared_bytes_allowed;  // by device and kernel
};

// Libraries register their kernels as they load, before this one's variables may be ready.
Registry& registry() {
  static auto* kernels = new Registry;
  return *kernels;
}

size_t shared_bytes_allowed(const void* kernel) {
  const auto& allowed = registry().shared_bytes_allowed;
  const auto found = allowed.find({current_device(), kernel});
  return found == allowed.end() ? kSharedBytesWithoutAsking : found->second;
}

bool is_a_line(dim3 size) { return size.x > 0 && size.y == 1 && size.z == 1; }

cudaError_t check(const cudaLaunchConfig_t& config, const void* kernel) {
  if (!is_a_line(config.gridDim) || !is_a_line(config.blockDim)) {
    return refuse(cudaErrorInvalidConfiguration, "the grid is empty or has several dimensions");
  }
  if (config.blockDim.x > kMaxThreads) {
    return refuse(cudaErrorInvalidConfiguration, "too many threads in a block");
  }
  if (config.dynamicSmemBytes > shared_bytes_allowed(kernel)) {
    return refuse(cudaErrorInvalidValue, "more shared memory than was asked for on this device");
  }
  if (device_of(config.stream) != current_device()) {
    return refuse(cudaErrorInvalidResourceHandle, "another device's stream");
  }
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaStream_t emulator_last_stream;

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) {
    return refuse(cudaErrorNotSupported, "this attribute of a kernel is not emulated");
  }
  if (static_cast<size_t>(value) > kMaxSharedBytes) {
    return refuse(cudaErrorInvalidValue, "too much shared memory for this card");
  }
  const std::scoped_lock held(registry().lock);
  registry().shared_bytes_allowed[{current_device(), kernel}] = value;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  const std::scoped_lock held(registry().lock);
  if (const cudaError_t error = check(*config, kernel); error != cudaSuccess) return error;
  const auto name = registry().names.find(kernel);
  if (name == registry().names.end()) return refuse(cudaErrorInvalidDeviceFunction, "no kernel");
  auto* translation = reinterpret_cast<Kernel>(dlsym(RTLD_DEFAULT, name->second));
  if (translation == nullptr) return refuse(cudaErrorNoKernelImageForDevice, name->second);
  ++emulator_counts.launches;
  emulator_last_stream = config->stream;
  if (is_capturing(config->stream) || run_grid(translation, arguments, *config)) return cudaSuccess;
  return refuse(cudaErrorLaunchFailure, name->second);
}

// nvcc's own code calls these.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
void** __cudaRegisterFatBinary(void* /*binary*/) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void** /*binary*/, const void* kernel, char* /*device_function*/,
                            const char* name) {
  const std::scoped_lock held(registry().lock);
  registry().names[kernel] = name;
}

void __cudaRegisterVar() {}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
unsigned __cudaPushCallConfiguration() { return 0; }
cudaError_t __cudaPopCallConfiguration() { return cudaSuccess; }

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

// Only torch's own kernels are launched with <<< >>>, and aten.py is meant to replace them all.
cudaError_t __cudaLaunchKernel(const void* kernel) {
  const std::scoped_lock held(registry().lock);
  return refuse(cudaErrorNoKernelImageForDevice, registry().names[kernel]);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

}  // extern "C"

}  // namespace emulator
