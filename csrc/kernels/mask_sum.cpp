#include "kernels/mask_sum.h"

#include <mutex>

#include "kernels/parallel.h"

namespace falkor::kernels {
namespace {

constexpr size_t kTasksPerThread = 32;
constexpr size_t kWordsPerStreamSetup = 64;  // a key schedule, in words of equal cost
constexpr size_t kFewestStreamsPerGroup = 16;

void add_streams(const aes::Backend& backend, aes::Streams streams, uint64_t offset,
                 Span<uint64_t> out) {
  const uint64_t odd = offset % 2;
  if (odd != 0) {
    uint64_t block[2] = {};
    backend.add_streams(streams, offset / 2, block, 2);
    out.data[0] += block[1];
  }
  backend.add_streams(streams, (offset / 2) + odd, out.data + odd, out.size - odd);
}

// Each thread owns whole tiles of the output.
void sum_by_range(Cpu cpu, const aes::Backend& backend, const MaskSum& job) {
  const size_t n = job.out.size;
  const size_t tiles = ceil_div(n, kTileWords * cpu.threads) * cpu.threads;
  const size_t tile_words = ceil_div(n, tiles * 8) * 8;  // whole cache lines
  for_each_tile(cpu, n, tile_words, [&](size_t begin, size_t end) {
    const Span<uint64_t> tile{job.out.data + begin, end - begin};
    if (job.write != Write::kAddToOutput) std::fill(tile.begin(), tile.end(), 0);
    add_streams(backend, job.streams, job.offset + begin, tile);
    if (job.write == Write::kNegatedSum) {
      for (uint64_t& word : tile) word = -word;
    }
  });
}

// With few tiles, threads share one: each sums a group of streams apart, then adds that in.
void sum_by_stream(Cpu cpu, const aes::Backend& backend, const MaskSum& job, size_t groups) {
  const size_t n = job.out.size;
  if (job.write != Write::kAddToOutput) std::fill(job.out.begin(), job.out.end(), 0);
  const bool negate = job.write == Write::kNegatedSum;
  std::mutex output;
  parallel_for(cpu, ceil_div(n, kTileWords) * groups, [&](size_t task) {
    const size_t begin = task / groups * kTileWords;
    const size_t size = std::min(kTileWords, n - begin);
    const size_t group = task % groups;
    const size_t count = job.streams.count;
    alignas(64) uint64_t part[kTileWords];
    std::fill_n(part, size, 0);
    add_streams(backend, job.streams.slice(count * group / groups, count * (group + 1) / groups),
                job.offset + begin, {part, size});
    const std::scoped_lock lock(output);
    for (size_t i = 0; i < size; ++i) job.out.data[begin + i] += negate ? -part[i] : part[i];
  });
}

}  // namespace

void mask_sum(Cpu cpu, const MaskSum& job) {
  const aes::Backend& backend = aes::backend();
  const size_t n = job.out.size;
  if (n == 0) return;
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
