// The body of legacy_cipher, for either device: eight blocks at a time, bitsliced.
#pragma once

#include "aes/bitsliced.h"
#include "kernels/random/cipher.h"

namespace falkor::kernels {

constexpr size_t kLegacyGroupBytes = aes::bitsliced::kBlocks * aes::kBlockBytes;

template <class Plane>
class LegacyBlocks {
  using Planes = aes::bitsliced::Planes<Plane>;

 public:
  explicit LegacyBlocks(const LegacyCipher& job)
      : buffers_(job.buffers), in_bytes_(job.in_bytes), out_bytes_(job.out_bytes), mode_(job.mode) {
    for (int round = 0; round <= kRounds; ++round) {
      const auto k = load<Plane>(job.keys.columns[round]);
      keys_[round] = transpose(Planes{{k, k, k, k, k, k, k, k}});
    }
  }

  [[nodiscard]] FALKOR_SHARED size_t groups() const {
    return ceil_div(out_bytes_, kLegacyGroupBytes);
  }

  FALKOR_SHARED void run(size_t group) const {
    const size_t first = group * kLegacyGroupBytes;
    Planes data{};
    memcpy(&data, buffers_.in + first, smaller(in_bytes_ - first, sizeof data));
    if (mode_ == LegacyMode::kEcbDecrypt) {
      data = decrypt(data);
    } else {
      const bool counting = mode_ == LegacyMode::kCtr;
      const Planes output = encrypt(counting ? counters(first / aes::kBlockBytes) : data);
      data = counting ? data ^ output : output;
    }
    memcpy(buffers_.out + first, &data, smaller(out_bytes_ - first, sizeof data));
  }

 private:
  static constexpr int kRounds = aes::kFewestRounds;

  FALKOR_SHARED static Planes counters(uint64_t first) {
    Planes blocks;
    for (Plane& block : blocks.bit) {
      block = Plane{static_cast<uint32_t>(first), static_cast<uint32_t>(first >> 32), 0, 0};
      ++first;
    }
    return blocks;
  }

  [[nodiscard]] FALKOR_SHARED Planes encrypt(const Planes& blocks) const {
    Planes state = transpose(blocks) ^ keys_[0];
    FALKOR_ROLLED
    for (int round = 1; round <= kRounds; ++round) {
      state = substitute_and_shift_rows(state);
      if (round < kRounds) state = mix_columns(state);
      state = state ^ keys_[round];
    }
    return transpose(state);
  }

  [[nodiscard]] FALKOR_SHARED Planes decrypt(const Planes& blocks) const {
    Planes state = transpose(blocks);
    FALKOR_ROLLED
    for (int round = kRounds; round >= 1; --round) {
      state = state ^ keys_[round];
      if (round < kRounds) state = undo_mix_columns(state);
      state = undo_substitute_and_shift_rows(state);
    }
    return transpose(state ^ keys_[0]);
  }

  Planes keys_[kRounds + 1];
  aes::Buffers buffers_;
  size_t in_bytes_;
  size_t out_bytes_;
  LegacyMode mode_;
};

}  // namespace falkor::kernels
