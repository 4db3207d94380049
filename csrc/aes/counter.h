// The CTR counter: a block read as a big-endian 128-bit integer that wraps.
#pragma once

#include "aes/platform.h"

namespace falkor::aes {

constexpr size_t kBlockBytes = 16;
constexpr size_t kKeyBytes = 32;
constexpr int kRounds = 14;

// A window is a run of counters that differ only in their last byte. Inside one, the state after
// round 2 is A(window) xor B(last byte), so those two rounds can be cached.
constexpr size_t kWindowBlocks = 256;

struct Counter {
  uint64_t high;
  uint64_t low;

  static Counter from_iv(const uint8_t* iv) {
    return {__builtin_bswap64(load<uint64_t>(iv)), __builtin_bswap64(load<uint64_t>(iv + 8))};
  }

  FALKOR_SHARED Counter operator+(uint64_t blocks) const {
    const uint64_t sum = low + blocks;
    return {high + static_cast<uint64_t>(sum < blocks), sum};
  }

  // B also depends on bytes 0, 5 and 10, which share a column with byte 15 after ShiftRows.
  // None of them moves until the low 40 bits wrap.
  [[nodiscard]] FALKOR_SHARED uint64_t blocks_until_cache_is_stale() const {
    constexpr uint64_t kPeriod = uint64_t{1} << 40;
    return kPeriod - (low % kPeriod);
  }
};

}  // namespace falkor::aes
