// Keys from the operating system.
#pragma once

#include <c10/util/Exception.h>
#include <sys/random.h>

#include <chrono>

#include "aes/counter.h"
#include "ops/fork.h"

namespace falkor::ops {

inline void fill_from_system(void* out, size_t bytes) {
  for (size_t filled = 0; filled < bytes;) {
    const ssize_t more = getrandom(static_cast<char*>(out) + filled, bytes - filled, 0);
    TORCH_CHECK(more >= 0 || errno == EINTR, "the system gave no random bytes: errno ", errno);
    filled += larger<ssize_t>(more, 0);
  }
}

// The system call takes longer than a small draw, so each thread fetches several keys at once. A
// key is wiped as it is handed out. The rest are dropped at a fork, and after a millisecond, so
// that a restored snapshot of the machine does not use them again.
inline void take_system_key(uint8_t (&key)[aes::kKeyBytes]) {
  using Clock = std::chrono::system_clock;  // unlike the steady one, it runs on during a pause
  constexpr size_t kBatch = 32;
  thread_local struct {
    uint8_t keys[kBatch][aes::kKeyBytes];
    size_t left;
    uint64_t fork_depth;
    Clock::time_point fetched;
  } batch{};

  const Clock::time_point now = Clock::now();
  const bool stale = std::chrono::abs(now - batch.fetched) > std::chrono::milliseconds(1);
  if (batch.left == 0 || stale || batch.fork_depth != fork_depth()) {
    fill_from_system(batch.keys, sizeof batch.keys);
    batch.left = kBatch;
    batch.fork_depth = fork_depth();
    batch.fetched = now;
  }
  std::memcpy(key, batch.keys[--batch.left], sizeof key);
  wipe(batch.keys[batch.left]);
}

}  // namespace falkor::ops
