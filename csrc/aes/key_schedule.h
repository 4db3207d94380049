// The AES-256 key schedule, for several keys at once. See isa.h.
#pragma once

#include "aes/isa.h"

namespace falkor::aes {

// One key's schedule is a chain of dependent steps. Side by side, eight cost little more than one.
template <class Isa>
class KeySchedules {
  using Vector = typename Isa::Vector;

 public:
  static constexpr size_t kCapacity = 8;

  FALKOR_ISA void expand(const uint8_t* keys, size_t count) {
    for (size_t i = 0; i < kCapacity; ++i) {
      const uint8_t* key = keys + ((i < count ? i : 0) * kKeyBytes);
      round_keys_[0][i] = load<Block>(key);
      round_keys_[1][i] = load<Block>(key + kBlockBytes);
    }
    FALKOR_UNROLL
    for (int round = 2; round <= kRounds; ++round) {
      for (size_t i = 0; i < kCapacity; i += kLanes<Isa>) {
        store(&round_keys_[round][i], next(load<Vector>(&round_keys_[round - 2][i]),
                                           load<Vector>(&round_keys_[round - 1][i]), round));
      }
    }
  }

  [[nodiscard]] Block round_key(size_t key, int round) const { return round_keys_[round][key]; }

 private:
  static constexpr uint64_t kEachColumn = 0x100000001;
  static constexpr uint64_t kZeros = 0x8080808080808080;

  FALKOR_ISA static Vector shuffle(Vector bytes, uint64_t low, uint64_t high) {
    return Isa::shuffle(bytes, Isa::broadcast(Block{low, high}));
  }

  FALKOR_ISA static Vector next(Vector older, Vector newer, int round) {
    const bool rotates = round % 2 == 0;
    const uint64_t last_column = (rotates ? 0x0c0f0e0d : 0x0f0e0d0c) * kEachColumn;
    const uint64_t constant = rotates ? kEachColumn << ((round / 2) - 1) : 0;

    // With four equal columns ShiftRows does nothing, so a last round is SubWord.
    const Vector zero{};
    const Vector column = Isa::first(shuffle(newer, last_column, last_column), zero);
    const Vector substituted =
        Isa::last(column, zero, Isa::round_key(Isa::broadcast(Block{constant, constant})));

    // Each column takes the xor of all before it.
    older ^= shuffle(older, 0x0302010080808080, 0x0b0a090807060504);
    older ^= shuffle(older, kZeros, 0x0706050403020100);
    return older ^ substituted;
  }

  alignas(sizeof(Vector)) Block round_keys_[kRounds + 1][kCapacity];
};

}  // namespace falkor::aes
