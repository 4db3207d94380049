// AES under one key for a whole kernel. The round keys are among its arguments.
#pragma once

#include "aes/tables.cuh"
#include "kernels/cuda/launch.cuh"

namespace falkor::kernels::cuda {

// With one table, several blocks of threads fit on each multiprocessor of any card.
class SingleKey {
  using Tables = aes::Tables<1>;

 public:
  // Each block has a table to fill, so it gets enough work to be worth that.
  static Grid grid(size_t items) {
    constexpr size_t kFewestItemsPerThread = 4;
    return strided_grid(ceil_div(items, kFewestItemsPerThread), Tables::kBytes);
  }

  // Every thread of the block must make one.
  FALKOR_DEVICE explicit SingleKey(const aes::RoundKeys& keys)
      : tables_(shared_memory), keys_(keys) {
    __syncthreads();
  }

  [[nodiscard]] FALKOR_DEVICE uint4 encrypt(aes::Counter counter) const {
    using aes::operator^;
    uint4 state = aes::to_block(counter) ^ key(0);
    FALKOR_ROLLED
    for (int round = 1; round < keys_.rounds; ++round) state = tables_.round(state, key(round));
    return tables_.last_round(state, key(keys_.rounds));
  }

 private:
  [[nodiscard]] FALKOR_DEVICE uint4 key(int round) const {
    const uint32_t* columns = keys_.columns[round];
    return {columns[0], columns[1], columns[2], columns[3]};
  }

  Tables tables_;
  const aes::RoundKeys& keys_;
};

}  // namespace falkor::kernels::cuda
