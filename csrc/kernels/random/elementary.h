// log, exp, sin and cos, to a few units in the last place, from IEEE arithmetic alone.
// Unlike a maths library's they vectorise, and give the same bits on every CPU and GPU.
#pragma once

#include <cmath>
#include <type_traits>

#include "aes/platform.h"

namespace falkor::kernels::elementary {

constexpr double kLog2 = 0.693147180559945309417;
constexpr double kPi = 3.141592653589793238463;

template <class Real>
struct Precision {
  static constexpr bool kSingle = std::is_same_v<Real, float>;
  using Bits = std::conditional_t<kSingle, uint32_t, uint64_t>;
  static constexpr int kMantissa = kSingle ? 23 : 52;
  static constexpr int kBias = kSingle ? 127 : 1023;
};

// The coefficients of Taylor series.
struct AtanhSeries {
  FALKOR_SHARED static constexpr double at(int i) { return 1.0 / ((2 * i) + 1); }
};

template <int kFirst, int kStep>
struct FactorialSeries {
  FALKOR_SHARED static constexpr double at(int i) {
    double factorial = 1;
    for (int k = 2; k <= kFirst + (kStep * i); ++k) factorial *= k;
    return 1 / factorial;
  }
};

// Estrin's scheme, whose chain of dependent steps is the shortest: terms kFirst to kFirst + kTerms.
template <class Series, int kTerms, int kFirst = 0, class Real>
FALKOR_SHARED Real polynomial(Real x) {
  if constexpr (kTerms == 1) {
    constexpr auto kCoefficient = static_cast<Real>(Series::at(kFirst));
    return kCoefficient;
  } else {
    constexpr int kLow = kTerms > 8 ? 8 : kTerms > 4 ? 4 : kTerms > 2 ? 2 : 1;
    const Real square = x * x, fourth = square * square;
    const Real power = kLow == 8 ? fourth * fourth : kLow == 4 ? fourth : kLow == 2 ? square : x;
    return polynomial<Series, kLow, kFirst>(x) +
           (power * polynomial<Series, kTerms - kLow, kFirst + kLow>(x));
  }
}

// log(1 + x), for 1 + x from sqrt(1/2) to sqrt(2).
template <class Real>
FALKOR_SHARED Real log1p_near_zero(Real x) {
  const Real s = x / (2 + x);
  return 2 * s * polynomial<AtanhSeries, Precision<Real>::kSingle ? 5 : 10>(s * s);
}

// A positive normal number as mantissa x 2^exponent, with the mantissa from sqrt(1/2) to sqrt(2).
template <class Real>
struct Split {
  Real mantissa;
  Real exponent;

  FALKOR_SHARED explicit Split(Real x) {
    using P = Precision<Real>;
    using Bits = typename P::Bits;
    const auto lowest = bit_cast<Bits>(static_cast<Real>(0.70710678118654752440));
    const Bits shifted = bit_cast<Bits>(x) + (bit_cast<Bits>(Real{1}) - lowest);
    mantissa = bit_cast<Real>((shifted & ((Bits{1} << P::kMantissa) - 1)) + lowest);
    exponent = static_cast<Real>(static_cast<int32_t>(shifted >> P::kMantissa) - P::kBias);
  }
};

// For positive normal numbers.
template <class Real>
FALKOR_SHARED Real log(Real x) {
  Split<Real> split(x);
  return (split.exponent * static_cast<Real>(kLog2)) + log1p_near_zero(split.mantissa - 1);
}

FALKOR_SHARED double log1p(double x) {
  const Split<double> split(1 + x);
  return (split.exponent * kLog2) + log1p_near_zero(split.exponent == 0 ? x : split.mantissa - 1);
}

// exp(x) - 1 - x, for |x| up to log(2) / 2.
template <class Real>
FALKOR_SHARED Real exp_tail_near_zero(Real x) {
  return x * x * polynomial<FactorialSeries<2, 1>, Precision<Real>::kSingle ? 6 : 12>(x);
}

template <class Real>
FALKOR_SHARED Real exp(Real x) {
  using P = Precision<Real>;
  using Bits = typename P::Bits;
  // Adding this rounds to an integer, which then sits in the low bits.
  constexpr auto kRound = static_cast<Real>(Bits{3} << (P::kMantissa - 1));
  constexpr auto kBeyondRange = static_cast<Real>(P::kBias);
  constexpr double kLog2High = 0x1.62ep-1;  // short, so that multiples of it are exact
  constexpr double kLog2Low = 3.1946184945309417232e-5;

  x = larger(smaller(x, kBeyondRange), -kBeyondRange);
  const Real twos = ((x * static_cast<Real>(1 / kLog2)) + kRound) - kRound;
  const Real rest =
      (x - (twos * static_cast<Real>(kLog2High))) - (twos * static_cast<Real>(kLog2Low));
  // In two steps, so that it overflows and underflows as it should.
  const Real half = ((twos / 2) + kRound) - kRound;
  const auto first = bit_cast<Real>(bit_cast<Bits>(half + (kRound + P::kBias)) << P::kMantissa);
  const auto second =
      bit_cast<Real>(bit_cast<Bits>((twos - half) + (kRound + P::kBias)) << P::kMantissa);
  return (1 + (rest + exp_tail_near_zero(rest))) * first * second;
}

// For |x| up to pi / 4.
template <class Real>
FALKOR_SHARED Real sin_near_zero(Real x) {
  return x * polynomial<FactorialSeries<1, 2>, Precision<Real>::kSingle ? 5 : 9>(-x * x);
}

template <class Real>
FALKOR_SHARED Real cos_near_zero(Real x) {
  return polynomial<FactorialSeries<0, 2>, Precision<Real>::kSingle ? 5 : 9>(-x * x);
}

}  // namespace falkor::kernels::elementary
