// mask_sum for short vectors. A lane is a stream, a warp owns a few blocks and a share of the
// streams, and the lanes are summed once, at the end. Keys never leave registers.
#pragma once

#include "kernels/cuda/mask_sum_task.cuh"
#include "kernels/cuda/warp_sum.cuh"

namespace falkor::kernels::cuda {

template <class Tables>
FALKOR_DEVICE void add_blocks(const Tables& tables, const uint4* key, aes::Counter start,
                              BlockSum (&sums)[kNarrowBlocks]) {
  using aes::operator^;
  uint4 older = key[0], newer = key[1];
  uint4 states[kNarrowBlocks];
  FALKOR_UNROLL
  for (uint32_t i = 0; i < kNarrowBlocks; ++i) states[i] = aes::to_block(start + i) ^ older;

  FALKOR_ROLLED
  for (int round = 1; round < aes::kRounds; ++round) {
    const uint4 prepared = Tables::prepare(newer), next = tables.next_key(older, newer, round + 1);
    FALKOR_UNROLL
    for (uint4& state : states) state = tables.round(state, prepared);
    older = newer;
    newer = next;
  }
  FALKOR_UNROLL
  for (uint32_t i = 0; i < kNarrowBlocks; ++i) sums[i].add(tables.last_round(states[i], newer));
}

template <int kTables>
__global__ void __launch_bounds__(kBlockThreads, 1) mask_sum_narrow(const MaskSumTask task) {
  const aes::Tables<kTables> tables(shared_memory);
  __syncthreads();
  const uint32_t warp = threadIdx.x / aes::kWarpLanes, lane = threadIdx.x % aes::kWarpLanes;
  const uint64_t pieces = ceil_div(task.blocks, kNarrowBlocks);

  // Neighbouring turns read the same keys, and go to different multiprocessors.
  for (uint64_t turn = (warp * gridDim.x) + blockIdx.x; turn < pieces * task.split;
       turn += uint64_t{gridDim.x} * kBlockWarps) {
    const uint64_t block = turn % pieces * kNarrowBlocks;
    BlockSum sums[kNarrowBlocks] = {};
    FALKOR_ROLLED
    for (uint64_t stream = (turn / pieces * aes::kWarpLanes) + lane; stream < task.streams;
         stream += task.split * aes::kWarpLanes) {
      add_blocks(tables, task.keys + (2 * stream),
                 task.counter(static_cast<uint32_t>(stream), block), sums);
    }
    FALKOR_UNROLL
    for (uint32_t i = 0; i < kNarrowBlocks; ++i) {
      const BlockSum sum{{warp_sum(sums[i].word[0]), warp_sum(sums[i].word[1])}};
      if (lane == 0) task.emit(block + i, sum);
    }
  }
}

}  // namespace falkor::kernels::cuda
