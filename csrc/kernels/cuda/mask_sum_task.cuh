// What the wide and narrow mask_sum kernels read and write.
#pragma once

#include "aes/tables.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/plan.h"
#include "kernels/masking/mask_sum.h"

namespace falkor::kernels::cuda {

// The two words of one AES block, summed over streams.
struct BlockSum {
  uint64_t word[2];

  FALKOR_DEVICE void add(uint4 block) {
    word[0] += (uint64_t{block.y} << 32) | block.x;
    word[1] += (uint64_t{block.w} << 32) | block.z;
  }
};

// Blocks are numbered from the one that holds the first output word.
struct MaskSumTask {
  const uint4* keys;  // two for each stream
  const uint4* ivs;
  uint32_t streams;
  uint64_t first_block;
  uint64_t blocks;
  uint64_t split;  // see Plan
  uint64_t* out;
  uint64_t n;
  uint32_t skipped_words;  // 1 if the output starts in the middle of a block
  bool negate;
  bool overwrite;

  [[nodiscard]] FALKOR_DEVICE aes::Counter counter(uint32_t stream, uint64_t block) const {
    return aes::to_counter(ivs[stream]) + (first_block + block);
  }

  FALKOR_DEVICE void emit(uint64_t block, const BlockSum& sum) const {
    FALKOR_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint64_t index = (2 * block) + half - skipped_words;  // a skipped word wraps past n
      const uint64_t value = negate ? -sum.word[half] : sum.word[half];
      if (index >= n) continue;
      if (overwrite) {
        out[index] = value;
      } else {
        atomic_add(out + index, value);
      }
    }
  }
};

// mask_sum with the plan given, so that tests and tuning can run any.
void run_plan(Gpu gpu, const MaskSum& job, const Plan& plan);

inline uint64_t aes_blocks(const MaskSum& job) {
  return ceil_div((job.offset % 2) + job.out.size, 2);
}

}  // namespace falkor::kernels::cuda
