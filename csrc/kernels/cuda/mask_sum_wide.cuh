// mask_sum for long vectors. A thread owns a block in each row of a tile and loops over the streams
// with its sums in registers, so no reduction crosses threads. Its blocks are a window apart: they
// share their last counter byte, and with it most of rounds 1 and 2.
#pragma once

#include "kernels/cuda/mask_sum_task.cuh"

namespace falkor::kernels::cuda {

// Streams that a group prepares between two barriers, with a thread for each window of each.
constexpr uint32_t kStaged = kGroupThreads / (kMaxRows + 1);

// One stream on one tile. Unless the counter ends in 0, the rows reach into one window more.
// The last counter byte touches only column 0 in round 1, so that column is kept apart.
template <int kRows>
struct StagedStream {
  uint4 round_keys[aes::kRounds - 2];  // from round 3 on
  uint4 after_round_2[kRows + 1];      // each window's state, less what column 0 adds
  uint32_t column_0[kRows + 1];        // after round 1, less what the last counter byte adds
  uint32_t last_counter_byte;
  uint32_t last_key_column;
  uint32_t column_0_varies;  // between windows: the counter's low 40 bits wrap in this tile
};

template <int kTables, int kRows>
constexpr uint32_t kWideSharedBytes =
    aes::Tables<kTables>::kBytes + (kBlockGroups * kStaged * sizeof(StagedStream<kRows>));

static_assert(kWideSharedBytes<2, kMaxRows> <= kTwoTableSharedBytes);

// What column 0 after round 1 adds to the state after round 2.
template <class Tables>
FALKOR_DEVICE uint4 spread(const Tables& tables, uint32_t column_0) {
  return {tables.template mix<0>(column_0), tables.template mix<3>(column_0),
          tables.template mix<2>(column_0), tables.template mix<1>(column_0)};
}

template <class Tables, int kRows>
FALKOR_DEVICE void stage(const Tables& tables, const uint4* key, aes::Counter start,
                         uint32_t window, StagedStream<kRows>& staged) {
  using aes::operator^;
  const uint4 key_0 = key[0], key_1 = key[1];
  const uint4 input = aes::to_block(start + (window * aes::kWindowBlocks)) ^ key_0;
  const uint4 after_round_1 = tables.round(input, Tables::prepare(key_1));
  uint4 older = key_1, newer = tables.next_key(key_0, key_1, 2);
  staged.column_0[window] = after_round_1.x ^ tables.template mix<3>(input.w);
  staged.after_round_2[window] =
      tables.round(after_round_1, Tables::prepare(newer)) ^ spread(tables, after_round_1.x);
  if (window != 0) return;

  staged.last_counter_byte = start.low % aes::kWindowBlocks;
  staged.last_key_column = key_0.w;
  staged.column_0_varies = start.blocks_until_cache_is_stale() <= kRows * aes::kWindowBlocks;
  FALKOR_UNROLL
  for (int round = 3; round <= aes::kRounds; ++round) {
    const uint4 next = tables.next_key(older, newer, round);
    staged.round_keys[round - 3] = round < aes::kRounds ? Tables::prepare(next) : next;
    older = newer;
    newer = next;
  }
}

template <class Tables, int kRows>
FALKOR_DEVICE void add_stream(const Tables& tables, const StagedStream<kRows>& staged,
                              uint32_t thread, BlockSum (&sums)[kRows]) {
  using aes::operator^;
  const uint32_t last_byte = staged.last_counter_byte + thread;
  const uint32_t carry = last_byte / aes::kWindowBlocks;
  const uint32_t from_last_byte =
      tables.template mix<3>((last_byte << 24) ^ staged.last_key_column);

  uint4 states[kRows];
  if (__builtin_expect(staged.column_0_varies == 0, 1)) {
    const uint4 shared_part = spread(tables, staged.column_0[0] ^ from_last_byte);
    FALKOR_UNROLL
    for (int row = 0; row < kRows; ++row) {
      states[row] = staged.after_round_2[row + carry] ^ shared_part;
    }
  } else {
    FALKOR_UNROLL
    for (int row = 0; row < kRows; ++row) {
      states[row] = staged.after_round_2[row + carry] ^
                    spread(tables, staged.column_0[row + carry] ^ from_last_byte);
    }
  }

  FALKOR_ROLLED  // to stay in the instruction cache
  for (int round = 3; round < aes::kRounds; ++round) {
    const uint4 key = staged.round_keys[round - 3];
    FALKOR_UNROLL
    for (int row = 0; row < kRows; ++row) states[row] = tables.round(states[row], key);
  }
  const uint4 key = staged.round_keys[aes::kRounds - 3];
  FALKOR_UNROLL
  for (int row = 0; row < kRows; ++row) sums[row].add(tables.last_round(states[row], key));
}

// Shared memory outlives a kernel, and the next one on this multiprocessor could read it.
FALKOR_DEVICE void wipe_shared(uint4* begin, uint32_t bytes) {
  volatile uint32_t* words = reinterpret_cast<uint32_t*>(begin);
  for (uint32_t i = threadIdx.x; i < bytes / 4; i += blockDim.x) words[i] = 0;
}

// Groups take equal runs of (tile, stream) pairs, in the order of the tiles.
template <int kTables, int kRows>
__global__ void __launch_bounds__(kBlockThreads, 1) mask_sum_wide(const MaskSumTask task) {
  using Tables = aes::Tables<kTables>;
  constexpr uint64_t kTileBlocks = kRows * kGroupThreads;
  const Tables tables(shared_memory);
  uint4* const staging = shared_memory + (Tables::kBytes / sizeof(uint4));
  const uint32_t group = threadIdx.x / kGroupThreads, thread = threadIdx.x % kGroupThreads;
  auto* const staged = reinterpret_cast<StagedStream<kRows>*>(staging) + (group * kStaged);

  const uint64_t pairs = ceil_div(task.blocks, kTileBlocks) * task.streams;
  const uint64_t first = ((uint64_t{blockIdx.x} * kBlockGroups) + group) * task.split;
  uint64_t left = first < pairs ? min(pairs - first, task.split) : 0;
  uint64_t tile = first / task.streams;
  auto stream = static_cast<uint32_t>(first % task.streams);
  BlockSum sums[kRows] = {};

  // A group that has run out of work still has to meet the other at the barriers.
  for (uint64_t done = 0; done < task.split; done += kStaged) {
    const auto count = static_cast<uint32_t>(min(left, uint64_t{kStaged}));
    __syncthreads();
    if (const uint32_t slot = thread / (kRows + 1); slot < count) {
      const uint32_t its_stream = (stream + slot) % task.streams;
      const uint64_t its_tile = tile + ((stream + slot) / task.streams);
      stage(tables, task.keys + (2 * size_t{its_stream}),
            task.counter(its_stream, its_tile * kTileBlocks), thread % (kRows + 1), staged[slot]);
    }
    __syncthreads();

    FALKOR_ROLLED
    for (uint32_t slot = 0; slot < count; ++slot) {
      add_stream(tables, staged[slot], thread, sums);
      --left;
      if (++stream < task.streams && left > 0) continue;
      FALKOR_UNROLL
      for (int row = 0; row < kRows; ++row) {
        task.emit((tile * kTileBlocks) + (row * kGroupThreads) + thread, sums[row]);
        sums[row] = {};
      }
      stream = 0;
      ++tile;
    }
  }
  __syncthreads();
  wipe_shared(staging, kWideSharedBytes<kTables, kRows> - Tables::kBytes);
}

}  // namespace falkor::kernels::cuda
