// The schedule of a single key of any size, made on the host for either device.
#pragma once

#include "aes/counter.h"
#include "aes/sbox_circuit.h"

namespace falkor::aes {

constexpr int kFewestRounds = 10;

// In AES's field.
constexpr uint32_t times_two(uint32_t a) { return ((a << 1) ^ ((a >> 7) * 0x1b)) & 0xff; }

struct RoundKeys {
  uint32_t columns[kRounds + 1][4];
  int rounds;

  // The key has 16, 24 or 32 bytes.
  RoundKeys(const uint8_t* key, size_t bytes) : columns{}, rounds(static_cast<int>(bytes / 4) + 6) {
    const size_t width = bytes / 4;
    const auto column = [this](size_t i) -> uint32_t& { return columns[i / 4][i % 4]; };
    std::memcpy(columns, key, bytes);
    uint32_t constant = 1;
    for (size_t i = width; i < 4 * static_cast<size_t>(rounds + 1); ++i) {
      uint32_t last = column(i - 1);
      if (i % width == 0) {
        last = substitute_bytes((last >> 8) | (last << 24)) ^ constant;
        constant = times_two(constant);
      } else if (width == 8 && i % width == 4) {
        last = substitute_bytes(last);
      }
      column(i) = column(i - width) ^ last;
    }
  }

 private:
  static uint32_t substitute_bytes(uint32_t word) {
    uint32_t planes[8];
    for (int k = 0; k < 8; ++k) planes[k] = word >> k;
    substitute(planes);
    uint32_t result = 0;
    for (int k = 0; k < 8; ++k) result |= (planes[k] & 0x01010101) << k;
    return result;
  }
};

}  // namespace falkor::aes
