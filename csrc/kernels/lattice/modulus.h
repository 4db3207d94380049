// Public constants of arithmetic modulo a prime. This is the only file that divides.
#pragma once

#include "aes/platform.h"

namespace falkor::lattice {

constexpr size_t kMostPrimes = 8;

// A constant w, kept as w 2^32 and w 2^64: the factors for the two halves of a word.
struct Factor {
  uint64_t for_low;
  uint64_t for_high;
};

// A prime below 2^62 that is 1 mod 2^32. Its form makes a step of Montgomery's reduction a single
// 32-bit product, which vector units have.
struct Modulus {
  uint64_t prime;

  [[nodiscard]] uint64_t times(uint64_t a, uint64_t b) const {
    return static_cast<uint64_t>(static_cast<__uint128_t>(a) * b % prime);
  }

  [[nodiscard]] uint64_t power(uint64_t base, uint64_t exponent) const {
    uint64_t result = 1;
    for (; exponent != 0; exponent /= 2, base = times(base, base)) {
      if (exponent % 2 != 0) result = times(result, base);
    }
    return result;
  }

  [[nodiscard]] uint64_t inverse(uint64_t a) const { return power(a, prime - 2); }

  [[nodiscard]] Factor factor(uint64_t w) const {
    const uint64_t for_low = times(w, uint64_t{1} << 32);
    return {for_low, times(for_low, uint64_t{1} << 32)};
  }
};

}  // namespace falkor::lattice
