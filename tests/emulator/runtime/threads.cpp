// Runs a grid on the calling thread. Each CUDA thread is a coroutine, which runs until a barrier
// or a shuffle, so the order is the same in every run.
#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "runtime.h"

// Saves x86-64's callee-saved registers on this stack and resumes another. swapcontext would make
// a system call each time.
extern "C" void emulator_switch_stack(void** save_to, void* resume);
asm(R"(
  .pushsection .text
  .globl emulator_switch_stack
  .type emulator_switch_stack, @function
emulator_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {

alignas(16) uint8_t shared_memory[kMaxSharedBytes];
uint32_t shared_bytes;

namespace {

constexpr size_t kSavedRegisters = 6;
// Not a power of two, or the tops of all the stacks would compete for one set of the cache.
constexpr size_t kStackWords = 8192 + 8;

enum class State : uint8_t { kReady, kAtWarpBarrier, kAtBlockBarrier, kDone };

struct Thread {
  void* stack_pointer;
  Place place;
  State state;
  uint32_t shuffled;
};

struct Launch {
  Kernel kernel;
  void** arguments;
  bool faulted;
};

alignas(16) void* stacks[kMaxThreads][kStackWords];
Thread threads[kMaxThreads];
Thread* running;
void* scheduler_stack_pointer;
Launch launch;

void suspend(State state) {
  running->state = state;
  emulator_switch_stack(&running->stack_pointer, scheduler_stack_pointer);
}

void thread_main() {
  launch.kernel(launch.arguments, running->place);
  suspend(State::kDone);
}

// The first switch to it returns into thread_main, with the stack aligned as after a call.
Thread new_thread(Place place) {
  void** return_address = stacks[place.thread] + kStackWords - 2;
  *return_address = reinterpret_cast<void*>(thread_main);
  return {static_cast<void*>(return_address - kSavedRegisters), place, State::kReady, 0};
}

uint32_t count_in(State state, const Thread* begin, const Thread* end) {
  return std::count_if(begin, end, [&](const Thread& thread) { return thread.state == state; });
}

void report(const char* what, uint64_t value) {
  std::fprintf(stderr, "emulator: %s: %#" PRIx64 "\n", what, value);
  launch.faulted = true;
}

// Up to the block's next barrier, or to the end.
void run_warp(Thread* begin, Thread* end) {
  while (true) {
    for (running = begin; running < end && !launch.faulted; ++running) {
      if (running->state == State::kDone) continue;
      emulator_switch_stack(&scheduler_stack_pointer, running->stack_pointer);
    }
    const uint32_t waiting = count_in(State::kAtWarpBarrier, begin, end);
    if (waiting == 0 || launch.faulted) return;
    if (waiting != kWarpSize) return report("only some lanes reached a warp's barrier", waiting);
  }
}

void run_block(Place place) {
  std::memset(shared_memory, kGarbage, shared_bytes);
  for (place.thread = 0; place.thread < place.threads; ++place.thread) {
    threads[place.thread] = new_thread(place);
  }
  do {
    for (uint32_t first = 0; first < place.threads; first += kWarpSize) {
      run_warp(threads + first, threads + std::min(first + kWarpSize, place.threads));
    }
  } while (!launch.faulted && count_in(State::kAtBlockBarrier, threads, threads + place.threads));
}

}  // namespace

bool run_grid(Kernel kernel, void** arguments, const cudaLaunchConfig_t& config) {
  launch = {kernel, arguments, false};
  shared_bytes = config.dynamicSmemBytes;
  forget_last_allocation();
  // Backwards, to expose a kernel that counts on the order of its blocks.
  for (uint32_t block = config.gridDim.x; block > 0 && !launch.faulted; --block) {
    run_block({0, config.blockDim.x, block - 1, config.gridDim.x});
  }
  return !launch.faulted;
}

void fault(const char* what, uint64_t value) {
  report(what, value);
  suspend(State::kDone);
  __builtin_unreachable();
}

void wait_for_block() { suspend(State::kAtBlockBarrier); }

void wait_for_warp(uint32_t lanes) {
  if (lanes != UINT32_MAX) fault("a mask of only some lanes is not emulated", lanes);
  suspend(State::kAtWarpBarrier);
}

uint32_t shuffle_down(uint32_t value, uint32_t delta, uint32_t last_lane, uint32_t lanes) {
  if (last_lane >= kWarpSize) fault("a shuffle in segments is not emulated", last_lane);
  delta %= kWarpSize;
  running->shuffled = value;
  wait_for_warp(lanes);
  if ((running->place.thread % kWarpSize) + delta <= last_lane) value = running[delta].shuffled;
  wait_for_warp(lanes);  // or the next shuffle could replace a value that is still to be read
  return value;
}

}  // namespace emulator
