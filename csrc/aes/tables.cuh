// The GPU's AES: look-up tables in shared memory.
//
// Each lane of a warp has its own copy in its own bank, so there are no key-dependent branches or
// bank conflicts. A state is four columns, each a little-endian word.
#pragma once

#include <cuda_runtime.h>

#include "aes/round_keys.h"

#define FALKOR_DEVICE __device__ __forceinline__

namespace falkor::aes {

constexpr uint32_t kWarpLanes = 32;
constexpr uint32_t kTableRowBytes = kWarpLanes * sizeof(uint32_t);
constexpr uint32_t kTableBytes = 256 * kTableRowBytes;

struct RoundTable {
  uint32_t column[256];  // MixColumns of (S[x], 0, 0, 0)
};

constexpr RoundTable make_round_table() noexcept {
  uint32_t power[255] = {}, log[256] = {};
  for (uint32_t i = 0, a = 1; i < 255; ++i, a ^= times_two(a)) {
    power[i] = a;
    log[a] = i;
  }
  RoundTable table{};
  for (uint32_t x = 0; x < 256; ++x) {
    const uint32_t inverse = x == 0 ? 0 : power[(255 - log[x]) % 255];
    const uint32_t smear =
        inverse ^ (inverse << 1) ^ (inverse << 2) ^ (inverse << 3) ^ (inverse << 4);
    const uint32_t s = ((smear ^ (smear >> 8)) & 0xff) ^ 0x63;
    table.column[x] = times_two(s) | (s << 8) | (s << 16) | ((times_two(s) ^ s) << 24);
  }
  return table;
}

static __device__ const RoundTable kRoundTable = make_round_table();

FALKOR_DEVICE uint4 operator^(uint4 a, uint4 b) {
  return {a.x ^ b.x, a.y ^ b.y, a.z ^ b.z, a.w ^ b.w};
}

template <int kBytes>
FALKOR_DEVICE uint32_t rotate_up(uint32_t column) {
  constexpr uint32_t kOrder = (0x32103210 >> (4 * (4 - kBytes))) & 0xffff;
  return kBytes == 0 ? column : __byte_perm(column, 0, kOrder);
}

FALKOR_DEVICE uint32_t swap_bytes(uint64_t low_half) {
  return __byte_perm(static_cast<uint32_t>(low_half), 0, 0x0123);
}

FALKOR_DEVICE Counter to_counter(uint4 block) {
  return {(uint64_t{swap_bytes(block.x)} << 32) | swap_bytes(block.y),
          (uint64_t{swap_bytes(block.z)} << 32) | swap_bytes(block.w)};
}

FALKOR_DEVICE uint4 to_block(Counter counter) {
  return {swap_bytes(counter.high >> 32), swap_bytes(counter.high), swap_bytes(counter.low >> 32),
          swap_bytes(counter.low)};
}

// One table fits every GPU. A second, where there is room, saves two rotations in three.
template <int kTables>
class Tables {
 public:
  static constexpr uint32_t kBytes = kTables * kTableBytes;

  // The whole block fills the tables, and must reach a barrier before it uses them.
  FALKOR_DEVICE explicit Tables(uint4* shared)
      : lane_address_(static_cast<uint32_t>(__cvta_generic_to_shared(shared)) +
                      (threadIdx.x % kWarpLanes * 4)) {
    auto* words = reinterpret_cast<uint32_t*>(shared);
    for (uint32_t i = threadIdx.x; i < kTableBytes / 4; i += blockDim.x) {
      const uint32_t column = kRoundTable.column[i / kWarpLanes];
      words[i] = column;
      if constexpr (kTables == 2) words[(kTableBytes / 4) + i] = rotate_up<1>(column);
    }
  }

  // What one byte of a column contributes to a column of the next state.
  template <int kRow>
  [[nodiscard]] FALKOR_DEVICE uint32_t mix(uint32_t column) const {
    return rotate_up<kRow - (kRow % kTables)>(entry<kRow % kTables, kRow>(column));
  }

  // A key in the form that round() takes.
  FALKOR_DEVICE static uint4 prepare(uint4 key) {
    if constexpr (kTables == 1) return key;
    return {rotate_up<2>(key.x), rotate_up<2>(key.y), rotate_up<2>(key.z), rotate_up<2>(key.w)};
  }

  [[nodiscard]] FALKOR_DEVICE uint4 round(uint4 s, uint4 prepared_key) const {
    return {column(s.x, s.y, s.z, s.w, prepared_key.x), column(s.y, s.z, s.w, s.x, prepared_key.y),
            column(s.z, s.w, s.x, s.y, prepared_key.z), column(s.w, s.x, s.y, s.z, prepared_key.w)};
  }

  [[nodiscard]] FALKOR_DEVICE uint4 last_round(uint4 s, uint4 key) const {
    return {substitute(s.x, s.y, s.z, s.w, key.x), substitute(s.y, s.z, s.w, s.x, key.y),
            substitute(s.z, s.w, s.x, s.y, key.z), substitute(s.w, s.x, s.y, s.z, key.w)};
  }

  // The key of `round`, from the two before it.
  [[nodiscard]] FALKOR_DEVICE uint4 next_key(uint4 older, uint4 newer, int round) const {
    const bool rotates = round % 2 == 0;
    const uint32_t last = rotates ? rotate_up<3>(newer.w) : newer.w;
    older.x ^= substitute(last, last, last, last, rotates ? 1U << ((round / 2) - 1) : 0);
    older.y ^= older.x;
    older.z ^= older.y;
    older.w ^= older.z;
    return older;
  }

 private:
  // One dp4a picks the byte, scales it and adds the lane's base, on the otherwise idle FMA pipe.
  template <int kRow>
  [[nodiscard]] FALKOR_DEVICE const uint8_t* address(uint32_t column) const {
    return static_cast<const uint8_t*>(
        __cvta_shared_to_generic(__dp4a(column, kTableRowBytes << (8 * kRow), lane_address_)));
  }

  template <int kTable, int kRow>
  [[nodiscard]] FALKOR_DEVICE uint32_t entry(uint32_t column) const {
    return *reinterpret_cast<const uint32_t*>(address<kRow>(column) + (kTable * kTableBytes));
  }

  [[nodiscard]] FALKOR_DEVICE uint32_t column(uint32_t a, uint32_t b, uint32_t c, uint32_t d,
                                              uint32_t prepared_key) const {
    if constexpr (kTables == 1) {
      return mix<0>(a) ^ mix<1>(b) ^ mix<2>(c) ^ mix<3>(d) ^ prepared_key;
    } else {
      // One rotation serves two look-ups, and undoes prepare().
      return mix<0>(a) ^ mix<1>(b) ^ rotate_up<2>(entry<0, 2>(c) ^ entry<1, 3>(d) ^ prepared_key);
    }
  }

  // Byte 1 of a table entry is the plain S-box.
  [[nodiscard]] FALKOR_DEVICE uint32_t substitute(uint32_t a, uint32_t b, uint32_t c, uint32_t d,
                                                  uint32_t key) const {
    return __byte_perm(address<0>(a)[1], address<1>(b)[1], 0x1140) ^
           __byte_perm(address<2>(c)[1], address<3>(d)[1], 0x4011) ^ key;
  }

  uint32_t lane_address_;
};

}  // namespace falkor::aes
