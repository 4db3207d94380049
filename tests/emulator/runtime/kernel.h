// What a translated kernel asks of the runtime.
#pragma once

#include <cstdint>

#include "arithmetic.h"

namespace emulator {

constexpr uint32_t kWarpSize = 32;
constexpr uint32_t kSharedAddress = 1024;  // as on sm_90
// Set in the address of a module's variable, which is in host memory.
constexpr uint64_t kModuleVariable = uint64_t{1} << 60;

struct Place {
  uint32_t thread;
  uint32_t threads;
  uint32_t block;
  uint32_t blocks;
};

using Kernel = void (*)(void** arguments, const Place& place);

// Ends the launch with an error.
[[noreturn, gnu::cold]] void fault(const char* what, uint64_t value);

void wait_for_block();
void wait_for_warp(uint32_t lanes);
uint32_t shuffle_down(uint32_t value, uint32_t delta, uint32_t last_lane, uint32_t lanes);

extern uint8_t shared_memory[];
extern uint32_t shared_bytes;

// Each of these turns an address in one of PTX's spaces into a pointer.

void* at_global(uint64_t address, uint32_t size);

// NOLINTBEGIN(performance-no-int-to-ptr): registers hold addresses as integers
[[gnu::always_inline]] inline void* at_shared(uint32_t address, uint32_t size) {
  const uint64_t offset = address - kSharedAddress;
  if (address % size != 0 || offset + size > shared_bytes) fault("bad shared address", address);
  return shared_memory + offset;
}

[[gnu::always_inline]] inline void* at_local(uint64_t address, uint32_t size) {
  if (address % size != 0) fault("misaligned local address", address);
  return reinterpret_cast<void*>(address);
}

[[gnu::always_inline]] inline void* at_param(uint64_t address, uint32_t /*size*/) {
  return reinterpret_cast<void*>(address);
}

[[gnu::always_inline]] inline void* at_const(uint64_t address, uint32_t /*size*/) {
  return reinterpret_cast<void*>(address & ~kModuleVariable);
}
// NOLINTEND(performance-no-int-to-ptr)

}  // namespace emulator
