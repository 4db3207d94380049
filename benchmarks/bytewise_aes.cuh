// AES-256 a byte at a time with its S-box in constant memory, as in tiny-AES-c and torchcsprng.
#pragma once

#include "aes/tables.cuh"

namespace falkor::baselines {

struct Schedule {
  uint4 key[aes::kRounds + 1];
};

struct SBox {
  uint8_t byte[256];
};

constexpr SBox make_sbox() noexcept {
  const aes::RoundTable table = aes::make_round_table();
  SBox sbox{};
  for (int x = 0; x < 256; ++x) sbox.byte[x] = static_cast<uint8_t>(table.column[x] >> 8);
  return sbox;
}

static __constant__ const SBox kSBox = make_sbox();

class BytewiseAes {
 public:
  FALKOR_DEVICE static uint4 encrypt(uint4 block, const Schedule& schedule) {
    using aes::operator^;
    block = block ^ schedule.key[0];
    FALKOR_ROLLED
    for (int round = 1; round <= aes::kRounds; ++round) {
      uint8_t state[16], shifted[16];
      store(state, block);
      FALKOR_UNROLL
      for (int i = 0; i < 16; ++i) shifted[i] = kSBox.byte[state[(i + (4 * (i % 4))) % 16]];
      FALKOR_UNROLL
      for (int i = 0; i < 16; ++i) {
        const uint8_t* column = shifted + (i - (i % 4));
        const uint8_t all = column[0] ^ column[1] ^ column[2] ^ column[3];
        const uint8_t mixed = all ^ doubled(shifted[i] ^ column[(i + 1) % 4]);
        state[i] = shifted[i] ^ (round < aes::kRounds ? mixed : 0);
      }
      block = load<uint4>(state) ^ schedule.key[round];
    }
    return block;
  }

 private:
  FALKOR_DEVICE static uint8_t doubled(uint8_t x) { return (x << 1) ^ ((x >> 7) * 0x1b); }
};

}  // namespace falkor::baselines
