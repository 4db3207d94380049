// Samplers that turn a fixed piece of the keystream, `Bits`, into `kValues` values.
// Keyed generators promise the same draws in every release, so none may change its output.
#pragma once

#include "kernels/random/bits.h"

namespace falkor::kernels {

template <class BitsType, class ValueType, size_t kCount = 1>
struct DirectSampler {
  using Bits = BitsType;
  using Value = ValueType;
  static constexpr size_t kValues = kCount;
};

// Runs a sampler eight times side by side. Each row of the bits holds one 32-bit piece for all
// eight, and each run of eight values one of its results, so vector code needs no shuffle.
template <class S>
struct EightAbreast {
  static constexpr size_t kLanes = 8, kRows = sizeof(typename S::Bits) / sizeof(uint32_t);
  static constexpr size_t kValues = kLanes * S::kValues;
  using Value = typename S::Value;
  struct Bits {
    uint32_t row[kRows][kLanes];
  };

  S sampler;

  FALKOR_SHARED void operator()(const Bits& bits, Value* out) const {
    Value values[S::kValues][kLanes];
    FALKOR_EACH_LANE
    for (size_t lane = 0; lane < kLanes; ++lane) {
      Value own[S::kValues];
      if constexpr (kRows == 2) {
        sampler({bits.row[0][lane], bits.row[1][lane]}, own);
      } else {
        sampler({{bits.row[0][lane], bits.row[1][lane]}, {bits.row[2][lane], bits.row[3][lane]}},
                own);
      }
      for (size_t i = 0; i < S::kValues; ++i) values[i][lane] = own[i];
    }
    for (size_t i = 0; i < S::kValues; ++i) {
      for (size_t lane = 0; lane < kLanes; ++lane) out[(i * kLanes) + lane] = values[i][lane];
    }
  }
};

// How a sampler reads the keystream: abreast if it makes floats from halves of words.
template <class S>
FALKOR_SHARED auto laid_out(const S& sampler) {
  if constexpr (std::is_class_v<typename S::Bits> && std::is_floating_point_v<typename S::Value>) {
    return EightAbreast<S>{sampler};
  } else {
    return sampler;
  }
}

// Integers from a range whose size is a power of two.
template <class Unsigned>
struct MaskedIntegers : DirectSampler<Unsigned, int64_t> {
  uint64_t mask;
  uint64_t lowest;

  FALKOR_SHARED void operator()(Unsigned bits, int64_t* out) const {
    *out = static_cast<int64_t>(lowest + (bits & mask));
  }
};

// Integers from any range whose kCount-th power is at most 2^64.
template <size_t kCount>
struct BoundedIntegers : DirectSampler<TwoWords, int64_t, kCount> {
  uint64_t range;
  uint64_t lowest;

  FALKOR_SHARED void operator()(TwoWords bits, int64_t* out) const {
    LongFraction fraction(bits);
    FALKOR_UNROLL
    for (size_t i = 0; i < kCount; ++i)
      out[i] = static_cast<int64_t>(lowest + fraction.take(range));
  }
};

struct Bernoulli : DirectSampler<uint64_t, float> {
  int64_t threshold;  // the probability times 2^62

  FALKOR_SHARED void operator()(uint64_t bits, float* out) const {
    *out = static_cast<int64_t>(bits >> 2) < threshold ? 1 : 0;
  }
};

template <class Real>
struct Uniform : DirectSampler<std::conditional_t<sizeof(Real) == 4, uint32_t, Word>, Real> {
  Real lowest;
  Real span;
  Real highest;  // the last value of the output's type before the upper end

  FALKOR_SHARED void operator()(typename Uniform::Bits bits, Real* out) const {
    *out = smaller(lowest + (unit_interval(bits) * span), highest);
  }
};

// Box and Muller's method.
template <class Real>
struct Normal : DirectSampler<TwoWords, Real, 2> {
  Real mean;
  Real deviation;

  FALKOR_SHARED void operator()(TwoWords bits, Real* out) const {
    const Real radius = std::sqrt(2 * exponential<Real>(bits.first));
    Direction<Real> direction(bits.second);
    out[0] = mean + (deviation * (radius * direction.x));
    out[1] = mean + (deviation * (radius * direction.y));
  }
};

template <class Real>
struct LogNormal : DirectSampler<TwoWords, Real, 2> {
  Real mean;
  Real deviation;

  FALKOR_SHARED void operator()(TwoWords bits, Real* out) const {
    Real logs[2];
    Normal<Real>{{}, mean, deviation}(bits, logs);
    out[0] = elementary::exp(logs[0]);
    out[1] = elementary::exp(logs[1]);
  }
};

template <class Real>
struct Cauchy : DirectSampler<Word, Real> {
  Real median;
  Real scale;

  FALKOR_SHARED void operator()(Word bits, Real* out) const {
    Direction<Real> direction(bits);
    *out = median + (scale * (direction.y / direction.x));
  }
};

template <class Real>
struct Exponential : DirectSampler<Word, Real> {
  Real mean;

  FALKOR_SHARED void operator()(Word bits, Real* out) const {
    *out = mean * exponential<Real>(bits);
  }
};

// The number of trials up to the first success.
struct Geometric : DirectSampler<Word, double> {
  double rate;     // -log(1 - p)
  double highest;  // that the output's type holds

  FALKOR_SHARED void operator()(Word bits, double* out) const {
    *out = smaller(std::ceil(exponential<double>(bits) / rate), highest);
  }
};

}  // namespace falkor::kernels
