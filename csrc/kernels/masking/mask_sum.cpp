#include "kernels/masking/mask_sum.h"

#include <mutex>

#include "kernels/parallel.h"

namespace falkor::kernels {
namespace {

constexpr size_t kTasksPerThread = 32;
constexpr size_t kWordsPerStreamSetup = 64;  // a key schedule, in words of equal cost
constexpr size_t kFewestStreamsPerGroup = 16;

void sum_tile(const aes::Backend& backend, const MaskSum& tile) {
  const uint64_t block = tile.offset / 2, odd = tile.offset % 2;
  if (odd != 0) {
    uint64_t halves[2] = {0, tile.write == Write::kAddToOutput ? tile.out.data[0] : 0};
    backend.sum_streams(tile.streams, block, halves, 2, tile.write);
    tile.out.data[0] = halves[1];
  }
  backend.sum_streams(tile.streams, block + odd, tile.out.data + odd, tile.out.size - odd,
                      tile.write);
}

void start_at_zero(const MaskSum& job) {
  if (job.write != Write::kAddToOutput) std::fill(job.out.begin(), job.out.end(), 0);
}

// Each thread owns whole tiles of the output.
void sum_by_range(Cpu cpu, const aes::Backend& backend, const MaskSum& job) {
  const size_t n = job.out.size;
  const size_t tiles = ceil_div(n, kTileWords * cpu.threads) * cpu.threads;
  const size_t tile_words = ceil_div(n, tiles * 8) * 8;  // whole cache lines
  for_each_tile(cpu, n, tile_words, [&](size_t begin, size_t end) {
    sum_tile(backend,
             {job.streams, job.offset + begin, {job.out.data + begin, end - begin}, job.write});
  });
}

// With few tiles, threads share one: each sums a group of streams apart, then adds that in.
void sum_by_stream(Cpu cpu, const aes::Backend& backend, const MaskSum& job, size_t groups) {
  const size_t n = job.out.size;
  start_at_zero(job);
  const Write write = job.write == Write::kNegatedSum ? Write::kNegatedSum : Write::kSum;
  std::mutex output;
  parallel_for(cpu, ceil_div(n, kTileWords) * groups, [&](size_t task) {
    const size_t begin = task / groups * kTileWords;
    const size_t size = std::min(kTileWords, n - begin);
    const size_t group = task % groups;
    const size_t count = job.streams.count;
    alignas(64) uint64_t part[kTileWords];
    const aes::Streams streams =
        job.streams.slice(count * group / groups, count * (group + 1) / groups);
    sum_tile(backend, {streams, job.offset + begin, {part, size}, write});
    const std::scoped_lock lock(output);
    for (size_t i = 0; i < size; ++i) job.out.data[begin + i] += part[i];
  });
}

}  // namespace

void mask_sum(Cpu cpu, const MaskSum& job) {
  const aes::Backend& backend = aes::backend();
  const size_t n = job.out.size;
  if (n == 0 || job.streams.count == 0) {
    start_at_zero(job);
    return;
  }
  const size_t work = (n + kWordsPerStreamSetup) * (job.streams.count + 1);
  cpu = at_most(cpu, work / kTileWords);

  const size_t groups = std::min(ceil_div(kTasksPerThread * cpu.threads, ceil_div(n, kTileWords)),
                                 job.streams.count / kFewestStreamsPerGroup);
  if (cpu.threads > 1 && groups > 1) {
    sum_by_stream(cpu, backend, job, groups);
  } else {
    sum_by_range(cpu, backend, job);
  }
}

}  // namespace falkor::kernels
