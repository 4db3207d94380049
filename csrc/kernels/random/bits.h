// From random bits to real numbers. Each function says which end points occur.
#pragma once

#include "kernels/random/elementary.h"

namespace falkor::kernels {

// Eight bytes of keystream, in halves: AVX2 converts only 32-bit integers to floats.
struct Word {
  uint32_t low;
  uint32_t high;

  [[nodiscard]] FALKOR_SHARED uint64_t value() const { return (uint64_t{high} << 32) | low; }
};

struct TwoWords {
  Word first;
  Word second;
};

// A multiple of 2^-24 in [0, 1).
FALKOR_SHARED float unit_interval(uint32_t bits) {
  return static_cast<float>(static_cast<int32_t>(bits >> 8)) * 0x1p-24F;
}

// A multiple of 2^-53 in [0, 1).
FALKOR_SHARED double unit_interval(Word bits) {
  return (static_cast<int32_t>(bits.high >> 1) * 0x1p-31) +
         (static_cast<int32_t>(bits.low >> 10) * 0x1p-53);
}

// In [2^-61, 1], as fine near 0 as 60 bits allow. It leaves the lowest three bits unused.
template <class Real>
FALKOR_SHARED Real positive_fraction(Word bits) {
  const auto high = static_cast<Real>(static_cast<int32_t>(bits.high >> 1));
  const auto low = static_cast<Real>(static_cast<int32_t>((bits.low >> 2) | 1));
  return (high * static_cast<Real>(0x1p-31)) + (low * static_cast<Real>(0x1p-61));
}

// A standard exponential in [2^-62, 42.9], so never 0. As a normal's radius it reaches 9.2.
template <class Real>
FALKOR_SHARED Real exponential(Word bits) {
  // The uniform number is kept as its distance from the nearer end, or rounding would cut off both
  // the smallest results and the largest.
  const Real distance = positive_fraction<Real>(bits) / 2;
  elementary::Split<Real> split((bits.low & 1) != 0 ? 1 - distance : distance);
  const Real excess = split.exponent == 0 ? -distance : split.mantissa - 1;
  return (split.exponent * static_cast<Real>(-elementary::kLog2)) -
         elementary::log1p_near_zero(excess);
}

// A uniform point on the unit circle. Neither coordinate is ever 0.
template <class Real>
struct Direction {
  Real x;
  Real y;

  FALKOR_SHARED explicit Direction(Word bits) {
    const Real angle = positive_fraction<Real>(bits) * static_cast<Real>(elementary::kPi / 4);
    const Real cos = elementary::cos_near_zero(angle), sin = elementary::sin_near_zero(angle);
    const bool swap = (bits.low & 1) != 0;
    x = swap ? sin : cos;
    y = swap ? cos : sin;
    x = (bits.low & 2) != 0 ? -x : x;
    y = (bits.low & 4) != 0 ? -y : y;
  }
};

// A fraction of 128 bits. Each take(range) multiplies it by the range and removes the whole part.
// While the ranges' product is at most 2^64, the results are jointly within 2^-64 of uniform.
class LongFraction {
 public:
  FALKOR_SHARED explicit LongFraction(TwoWords bits)
      : low_(bits.first.value()), high_(bits.second.value()) {}

  FALKOR_SHARED uint64_t take(uint64_t range) {
    const __uint128_t low = __uint128_t{low_} * range;
    const __uint128_t high = (__uint128_t{high_} * range) + static_cast<uint64_t>(low >> 64);
    low_ = static_cast<uint64_t>(low);
    high_ = static_cast<uint64_t>(high);
    return static_cast<uint64_t>(high >> 64);
  }

 private:
  uint64_t low_;
  uint64_t high_;
};

}  // namespace falkor::kernels
