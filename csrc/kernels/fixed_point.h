// Numbers to ring words and back. Encoding takes no branch on a value, and all of it vectorises.
// Every device gives the same words, provided that the compiler fuses no multiply with an add.
#pragma once

#include <cmath>

#include "kernels/payload.h"

namespace falkor::kernels {

// Calls visit with a pointer to the segment's numbers, of the type that its format names.
template <class Visit>
auto with_numbers(const Segment& segment, const Visit& visit) {
  switch (segment.format) {
    case Format::kFloat64: return visit(static_cast<const double*>(segment.data));
    case Format::kFloat32: return visit(static_cast<const float*>(segment.data));
    case Format::kFloat16: return visit(static_cast<const Float16*>(segment.data));
    case Format::kBFloat16: return visit(static_cast<const BFloat16*>(segment.data));
    case Format::kInt64: return visit(static_cast<const int64_t*>(segment.data));
    default: return visit(static_cast<const uint64_t*>(segment.data));
  }
}

// Adding this to a double below 2^51 rounds it to an integer, which then sits in the low bits.
constexpr double kRoundingBias = 0x1.8p52;

// Rounds to nearest, ties to even, for |x| <= 2^62. AVX2 has no instruction for this.
FALKOR_SHARED uint64_t round_to_word(double x) {
  const double high = (x * 0x1p-32) + kRoundingBias;
  const double low = (x - ((high - kRoundingBias) * 0x1p32)) + kRoundingBias;
  return (bit_cast<uint64_t>(high) << 32) + bit_cast<uint64_t>(low) -
         bit_cast<uint64_t>(double{kRoundingBias});
}

// The nearest double to a word that is read as signed.
inline double word_to_double(uint64_t word) {
  const double high = bit_cast<double>((word >> 32) ^ 0x4530000080000000) - 0x1.000008p84;
  const double low = bit_cast<double>((word & 0xffffffff) | 0x4330000000000000) - 0x1p52;
  return high + low;
}

// Rounds to nearest, ties to even.
inline int64_t divide_rounded(int64_t sum, int64_t weight) {
  const int64_t rest = sum % weight;
  const int64_t floor = (sum / weight) - static_cast<int64_t>(rest < 0);
  const int64_t below = rest < 0 ? rest + weight : rest, above = weight - below;
  return floor + static_cast<int64_t>(below > above || (below == above && floor % 2 != 0));
}

struct Encoded {
  uint64_t word;
  bool fits;
};

// A float x becomes round(weight x 2^fraction_bits), and an integer x becomes weight x.
class Encoder {
 public:
  // No word fits whose magnitude is above `limit`, which is below 2^62.
  Encoder(uint64_t weight, int fraction_bits, uint64_t limit)
      : weight_(weight),
        integer_limit_(weight == 0 ? INT64_MAX : limit / weight),
        scale_(std::ldexp(static_cast<double>(weight), fraction_bits)),
        float_limit_(static_cast<double>(limit)) {
    if (static_cast<uint64_t>(float_limit_) > limit) float_limit_ = std::nextafter(float_limit_, 0);
  }

  [[nodiscard]] uint64_t weight() const { return weight_; }

  // NaN fails the comparison, and so does infinity times a weight of zero.
  FALKOR_SHARED Encoded operator()(double x) const {
    const double scaled = x * scale_;
    return {round_to_word(scaled), fabs(scaled) <= float_limit_};
  }

  FALKOR_SHARED Encoded operator()(float x) const { return (*this)(static_cast<double>(x)); }

  FALKOR_SHARED Encoded operator()(Float16 x) const { return (*this)(static_cast<float>(x)); }
  FALKOR_SHARED Encoded operator()(BFloat16 x) const { return (*this)(static_cast<float>(x)); }

  FALKOR_SHARED Encoded operator()(int64_t x) const {
    const auto word = static_cast<uint64_t>(x);
    return {word * weight_, word + integer_limit_ <= 2 * integer_limit_};
  }

  FALKOR_SHARED Encoded operator()(uint64_t x) const { return {x * weight_, x <= integer_limit_}; }

 private:
  uint64_t weight_;
  uint64_t integer_limit_;
  double scale_;
  double float_limit_;
};

}  // namespace falkor::kernels
