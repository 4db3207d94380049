// Device memory. Its addresses are mapped with no access, so that host code which reads one
// crashes as it would beside a GPU. The bytes lie kShadowOffset further on.
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "runtime.h"

// NOLINTBEGIN(performance-no-int-to-ptr): the addresses are chosen here
namespace emulator {
namespace {

constexpr uint64_t kFirstAddress = uint64_t{1} << 45;
constexpr uint64_t kAddressesPerDevice = uint64_t{1} << 40;
constexpr uint64_t kShadowOffset = kDevices * kAddressesPerDevice;
constexpr uint64_t kGap = uint64_t{2} << 20;  // between allocations, and their alignment
constexpr size_t kMostGarbage = size_t{32} << 20;

struct Range {
  uint64_t begin = 0;
  uint64_t end = 0;

  [[nodiscard]] bool holds(uint64_t address, uint64_t size) const {
    return begin <= address && address + size <= end;
  }
};

class Allocations {
 public:
  void add(Range range) {
    const std::scoped_lock held(lock_);
    by_end_[range.end] = range;
  }

  // Is empty if no allocation holds the address.
  Range around(uint64_t address) {
    const std::scoped_lock held(lock_);
    const auto next = by_end_.upper_bound(address);
    return next != by_end_.end() && next->second.holds(address, 1) ? next->second : Range{};
  }

  Range remove(uint64_t address) {
    const Range range = around(address);
    const std::scoped_lock held(lock_);
    by_end_.erase(range.end);
    return range;
  }

 private:
  std::mutex lock_;
  std::map<uint64_t, Range> by_end_;
};

// Never destroyed, since torch frees memory while the process exits.
Allocations& on_devices() {
  static auto* allocations = new Allocations;
  return *allocations;
}

Allocations& pinned() {
  static auto* allocations = new Allocations;
  return *allocations;
}

std::atomic<uint64_t> addresses_used[kDevices];
Range last_allocation;

uint64_t address_of(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

uint64_t device_at(uint64_t address) { return (address - kFirstAddress) / kAddressesPerDevice; }

bool on_a_device(const void* pointer) { return device_at(address_of(pointer)) < kDevices; }

void* bytes_at(const void* pointer) {
  return reinterpret_cast<void*>(address_of(pointer) + (on_a_device(pointer) ? kShadowOffset : 0));
}

bool map_at(void* pointer, size_t size, int protection) {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
  return mmap(pointer, size, protection, kFlags, -1, 0) == pointer;
}

}  // namespace

void forget_last_allocation() { last_allocation = {}; }

void* at_global(uint64_t address, uint32_t size) {
  if (address % size != 0) fault("misaligned address", address);
  if ((address & kModuleVariable) != 0) return at_const(address, size);
  if (!last_allocation.holds(address, size)) {
    if (device_at(address) != static_cast<uint64_t>(current_device())) {
      fault("not this device's memory", address);
    }
    last_allocation = on_devices().around(address);
    if (!last_allocation.holds(address, size)) fault("out of bounds", address);
  }
  return reinterpret_cast<void*>(address + kShadowOffset);
}

extern "C" {

void* emulator_bytes_at(const void* pointer) { return bytes_at(pointer); }

cudaError_t cudaMalloc(void** pointer, size_t size) {
  *pointer = nullptr;
  if (size == 0) return cudaSuccess;
  const int device = current_device();
  const uint64_t address = kFirstAddress + (device * kAddressesPerDevice) +
                           addresses_used[device].fetch_add(((size / kGap) + 2) * kGap);
  void* start = reinterpret_cast<void*>(address);
  if (!map_at(start, size, PROT_NONE) || !map_at(bytes_at(start), size, PROT_READ | PROT_WRITE)) {
    return refuse(cudaErrorMemoryAllocation, "cannot map device memory");
  }
  std::memset(bytes_at(start), kGarbage, std::min(size, kMostGarbage));
  on_devices().add({address, address + size});
  *pointer = start;
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  if (pointer == nullptr) return cudaSuccess;
  const Range range = on_devices().remove(address_of(pointer));
  if (range.begin != address_of(pointer)) return refuse(cudaErrorInvalidValue, "not allocated");
  munmap(pointer, range.end - range.begin);
  munmap(bytes_at(pointer), range.end - range.begin);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned /*flags*/) {
  constexpr size_t kPage = 4096;
  const size_t whole_pages = ((size / kPage) + 1) * kPage;
  *pointer = std::aligned_alloc(kPage, whole_pages);
  if (*pointer == nullptr) return refuse(cudaErrorMemoryAllocation, "no host memory");
  pinned().add({address_of(*pointer), address_of(*pointer) + whole_pages});
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  pinned().remove(address_of(pointer));
  std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (on_a_device(pointer)) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = static_cast<int>(device_at(address_of(pointer)));
  } else if (pinned().around(address_of(pointer)).end != 0) {
    attributes->type = cudaMemoryTypeHost;
  }
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* unused, size_t* total) {
  *unused = *total = kMemoryBytes;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t size, cudaStream_t /*stream*/) {
  std::memset(bytes_at(pointer), value, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind /*kind*/,
                            cudaStream_t /*stream*/) {
  if (on_a_device(to) && !on_a_device(from)) {
    ++emulator_counts.copies_to_gpu;
    emulator_counts.bytes_to_gpu += size;
  } else if (on_a_device(from) && !on_a_device(to)) {
    ++emulator_counts.copies_to_host;
    emulator_counts.bytes_to_host += size;
  }
  std::memmove(bytes_at(to), bytes_at(from), size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  ++emulator_counts.waits;
  return cudaMemcpyAsync(to, from, size, kind, nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int /*to_device*/, const void* from, int /*from_device*/,
                                size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

}  // extern "C"

}  // namespace emulator
// NOLINTEND(performance-no-int-to-ptr)
