// Numbers to ring words and back. Encoding takes no branch on a value, and all of it vectorises.
// Every device gives the same words, provided that the compiler fuses no multiply with an add.
#pragma once

#include <cmath>
#include <type_traits>
#include <utility>

#include "kernels/masking/payload.h"

namespace falkor::kernels {

// Reads like a pointer to `start` minus `end`: in float64, or for integers mod 2^64.
template <class Number>
struct Changes {
  const Number* start;
  const Number* end;

  FALKOR_SHARED Changes operator+(size_t count) const { return {start + count, end + count}; }

  FALKOR_SHARED auto operator[](size_t i) const {
    if constexpr (std::is_integral_v<Number>) {
      return static_cast<int64_t>(static_cast<uint64_t>(start[i]) - static_cast<uint64_t>(end[i]));
    } else if constexpr (std::is_same_v<Number, double>) {
      return start[i] - end[i];
    } else {
      return static_cast<double>(static_cast<float>(start[i])) - static_cast<float>(end[i]);
    }
  }
};

template <class Number, class Visit>
auto with_numbers_of_type(const Segment& segment, const Visit& visit) {
  const auto* numbers = static_cast<const Number*>(segment.data);
  if (segment.start == nullptr) return visit(numbers);
  return visit(Changes<Number>{static_cast<const Number*>(segment.start), numbers});
}

// Calls visit with a pointer to the segment's numbers, of the type that its format names, or with
// their `Changes`.
template <class Visit>
auto with_numbers(const Segment& segment, const Visit& visit) {
  switch (segment.format) {
    case Format::kFloat64: return with_numbers_of_type<double>(segment, visit);
    case Format::kFloat32: return with_numbers_of_type<float>(segment, visit);
    case Format::kFloat16: return with_numbers_of_type<Float16>(segment, visit);
    case Format::kBFloat16: return with_numbers_of_type<BFloat16>(segment, visit);
    case Format::kInt64: return with_numbers_of_type<int64_t>(segment, visit);
    default: return with_numbers_of_type<uint64_t>(segment, visit);
  }
}

template <class Numbers>
constexpr bool kAreFloats = !std::is_integral_v<std::decay_t<decltype(std::declval<Numbers>()[0])>>;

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

// A float x becomes round(factor weight x 2^fraction_bits), and an integer x becomes weight x.
class Encoder {
 public:
  // No word fits whose magnitude is above `limit`, which is below 2^62.
  Encoder(uint64_t weight, int fraction_bits, uint64_t limit, double factor = 1)
      : weight_(weight),
        integer_limit_(weight == 0 ? INT64_MAX : limit / weight),
        scale_(std::ldexp(static_cast<double>(weight) * factor, fraction_bits)),
        float_limit_(static_cast<double>(limit)) {
    if (static_cast<uint64_t>(float_limit_) > limit) float_limit_ = std::nextafter(float_limit_, 0);
  }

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

// The compact encoding. A float x becomes weight x 2^fraction_bits, rounded up or down at random
// so that it is right on average, and two of these lanes make the word low + high 2^32.
class PairEncoder {
 public:
  static constexpr int kLaneBits = 32;

  // `limit` is the largest magnitude of a lane, in units of 2^-32. The coins need to be fresh for
  // each upload, but not secret: they are masked with the rest, and hide nothing themselves.
  PairEncoder(uint64_t weight, int fraction_bits, uint64_t limit, uint32_t seed)
      : fine_(weight, fraction_bits + kLaneBits, limit), seed_(seed) {}

  // For the word at `position`. A lane is the high half of a finer encoding, after the coin has
  // had its chance to carry into it.
  template <class Float>
  FALKOR_SHARED Encoded operator()(Float x, Float y, size_t position) const {
    const uint32_t counter = seed_ + (2 * static_cast<uint32_t>(position));
    Encoded low = fine_(x), high = fine_(y);  // NOLINT(misc-const-correctness): for GCC 12
    const uint64_t biased_low = (low.word + coin(counter) + kSignBit) >> kLaneBits;
    const uint64_t shifted_high = (high.word + coin(counter + 1)) >> kLaneBits << kLaneBits;
    return {shifted_high + biased_low - (kSignBit >> kLaneBits),
            static_cast<bool>(static_cast<int>(low.fits) & static_cast<int>(high.fits))};
  }

  // For the last float of an odd number. The high lane is 0.
  template <class Float>
  FALKOR_SHARED Encoded operator()(Float x, size_t position) const {
    return (*this)(x, Float(0.0F), position);
  }

 private:
  static constexpr uint64_t kSignBit = uint64_t{1} << 63;

  // A bijection, so a uniform seed makes each coin uniform. The constants are Chris Wellons's.
  FALKOR_SHARED static uint32_t coin(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x7feb352dU;
    x = (x ^ (x >> 15)) * 0x846ca68bU;
    return x ^ (x >> 16);
  }

  Encoder fine_;
  uint32_t seed_;
};

inline int32_t low_lane(uint64_t word) { return static_cast<int32_t>(word); }

// A negative low lane has borrowed from this one.
inline int32_t high_lane(uint64_t word) { return static_cast<int32_t>((word + 0x80000000) >> 32); }

}  // namespace falkor::kernels
