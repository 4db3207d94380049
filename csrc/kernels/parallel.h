// Spreads CPU work over threads and vector lanes.
#pragma once

#include <algorithm>

#include "aes/backend.h"
#include "kernels/device.h"

namespace falkor::kernels {

// 128 KB of words, which stay in L2 while stream after stream is added to them.
constexpr size_t kTileWords = 16384;

// No more threads than have enough to do: waking one costs a few microseconds.
inline Cpu at_most(Cpu cpu, size_t useful_threads) {
  return {static_cast<int>(std::clamp<size_t>(useful_threads, 1, cpu.threads))};
}

// Runs task(0) to task(count - 1), none of which may throw. Threads start on long runs, so that
// they seldom fault in the same huge page, and even out on short ones.
template <class Task>
void parallel_for(Cpu cpu, size_t count, const Task& task) {
  const int threads = at_most(cpu, count).threads;
  if (threads == 1) {
    for (size_t i = 0; i < count; ++i) task(i);
    return;
  }
#pragma omp parallel for num_threads(threads) schedule(guided)
  for (size_t i = 0; i < count; ++i) task(i);
}

// Runs task(begin, end) on each tile of [0, n).
template <class Task>
void for_each_tile(Cpu cpu, size_t n, size_t tile, const Task& task) {
  parallel_for(cpu, ceil_div(n, tile),
               [&](size_t i) { task(i * tile, std::min(n, (i + 1) * tile)); });
}

#ifdef __x86_64__
template <class Body>
__attribute__((target("avx2,bmi2"), flatten)) auto with_avx2(const Body& body) {
  return body();
}
#endif

// Compiles `body` once more for wider vectors, and runs that copy if the AES back end uses them.
// Call it inside a parallel task, not around one. The results are the same either way.
template <class Body>
auto vectorised(const aes::Backend& backend, const Body& body) {
#ifdef __x86_64__
  if (backend.vector_bits >= 256) return with_avx2(body);
#endif
  static_cast<void>(backend);
  return body();
}

}  // namespace falkor::kernels
