// Chooses the mask_sum kernel and its grid. Plain C++, so that it can be tested with no GPU.
#pragma once

#include <algorithm>

#include "aes/counter.h"

namespace falkor::kernels::cuda {

constexpr uint32_t kBlockThreads = 512;  // one block stays on each multiprocessor
constexpr uint32_t kBlockWarps = kBlockThreads / 32;

// Wide kernel: a group of threads covers a window, and a tile is up to 8 windows, called rows.
constexpr uint32_t kGroupThreads = aes::kWindowBlocks;
constexpr uint32_t kBlockGroups = kBlockThreads / kGroupThreads;
constexpr uint32_t kMaxRows = 8;

// Narrow kernel: a warp covers this many AES blocks.
constexpr uint32_t kNarrowBlocks = 4;

// Two tables and the staged streams; a T4 has less.
constexpr uint32_t kTwoTableSharedBytes = 96 * 1024;

struct Card {
  uint32_t processors;
  uint32_t shared_bytes;  // the most that a block may ask for
};

struct Plan {
  uint32_t rows;  // in a tile of the wide kernel; 0 chooses the narrow one
  uint32_t tables;
  uint32_t blocks;
  // Wide: how many (tile, stream) pairs each group takes. Narrow: how many warps split the streams.
  uint64_t split;
  bool single_writer;  // of each output word, which then needs neither zeroing nor atomics
};

// Both kernels are bound by shared-memory loads, so costs are counted in those.
struct Candidate {
  Plan plan;
  uint64_t loads;  // by the busiest multiprocessor's warps
};

inline Candidate plan_wide(Card card, uint64_t streams, uint64_t aes_blocks, uint32_t rows) {
  constexpr uint64_t kLoadsPerRow = 196, kLoadsPerStream = 32;
  constexpr uint64_t kTilesThatHideRounding = 16;
  const uint64_t tiles = ceil_div(aes_blocks, uint64_t{rows} * kGroupThreads);
  const uint64_t groups = uint64_t{card.processors} * kBlockGroups;
  const uint64_t pairs = tiles >= kTilesThatHideRounding * groups
                             ? ceil_div(tiles, groups) * streams
                             : ceil_div(tiles * streams, groups);
  const auto blocks = static_cast<uint32_t>(ceil_div(tiles * streams, pairs * kBlockGroups));
  return {{rows, 0, blocks, pairs, pairs % streams == 0},
          kBlockWarps * pairs * ((rows * kLoadsPerRow) + kLoadsPerStream)};
}

inline Candidate plan_narrow(Card card, uint64_t streams, uint64_t aes_blocks) {
  constexpr uint64_t kLoadsPerPass = (kNarrowBlocks * 224) + 96;  // no cache, and a key schedule
  const uint64_t pieces = ceil_div(aes_blocks, kNarrowBlocks);
  const uint64_t warps = uint64_t{card.processors} * kBlockWarps;
  const uint64_t passes = ceil_div(streams, 32);
  // Several tasks a warp, so that an uneven last turn costs little.
  const uint64_t shares = std::min(passes, ceil_div(8 * warps, pieces));
  const uint64_t tasks = pieces * shares;
  const auto blocks = static_cast<uint32_t>(std::min<uint64_t>(tasks, card.processors));
  return {{0, 0, blocks, shares, shares == 1},
          ceil_div(tasks, blocks) * ceil_div(passes, shares) * kLoadsPerPass};
}

// Neither count is 0.
inline Plan plan_mask_sum(Card card, uint64_t streams, uint64_t aes_blocks) {
  Candidate best = plan_narrow(card, streams, aes_blocks);
  for (uint32_t rows = 1; rows <= kMaxRows; rows *= 2) {
    const Candidate wide = plan_wide(card, streams, aes_blocks, rows);
    if (wide.loads <= best.loads) best = wide;
  }
  best.plan.tables = card.shared_bytes >= kTwoTableSharedBytes ? 2 : 1;
  return best.plan;
}

}  // namespace falkor::kernels::cuda
