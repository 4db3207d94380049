// Fills an array with random numbers, as a pure function of a key, a call number and a sampler.
//
// Call c reads AES-256-CTR from the counter c 2^64. A direct sampler reads that stream in order.
// Attempt a at element i of a rejection sampler reads block a 2^48 + i. So no result depends on the
// device, or on how the work is divided.
#pragma once

#include <variant>

#include "aes/counter.h"
#include "kernels/device.h"
#include "kernels/numbers.h"
#include "kernels/random/direct_samplers.h"
#include "kernels/random/rejection_samplers.h"

namespace falkor::kernels {

constexpr uint64_t kBlocksPerAttempt = uint64_t{1} << 48;

struct Call {
  uint8_t key[aes::kKeyBytes];
  uint64_t number;
};

using Sampler =
    std::variant<MaskedIntegers<uint32_t>, MaskedIntegers<uint64_t>, BoundedIntegers<1>,
                 BoundedIntegers<2>, BoundedIntegers<4>, Bernoulli, Geometric, Uniform<float>,
                 Uniform<double>, Normal<float>, Normal<double>, LogNormal<float>,
                 LogNormal<double>, Cauchy<float>, Cauchy<double>, Exponential<float>,
                 Exponential<double>, BernoulliEach, Poisson, Binomial, Gamma<false>, Gamma<true>>;

template <class S, class = void>
constexpr bool kRejects = false;
template <class S>
constexpr bool kRejects<S, std::void_t<decltype(S::kCases)>> = true;

// The sampler that spends the least keystream on integers from `lowest`. A range of 0 means 2^64.
inline Sampler integers(uint64_t range, int64_t lowest) {
  const auto base = static_cast<uint64_t>(lowest);
  const uint64_t last = range - 1;
  if ((range & last) == 0) {
    if (last <= UINT32_MAX) return MaskedIntegers<uint32_t>{{}, last, base};
    return MaskedIntegers<uint64_t>{{}, last, base};
  }
  if (last <= UINT16_MAX) return BoundedIntegers<4>{{}, range, base};
  if (last <= UINT32_MAX) return BoundedIntegers<2>{{}, range, base};
  return BoundedIntegers<1>{{}, range, base};
}

struct Draw {
  Numbers out;
  size_t size;
  Numbers parameters[2];  // of a rejection sampler, one for each element; either may be `out`

  template <size_t kCount>
  FALKOR_SHARED void read_parameters(size_t index, double (&values)[kCount]) const {
    for (size_t i = 0; i < kCount; ++i) values[i] = parameters[i].read(index);
  }
};

void draw(Cpu cpu, const Call& call, const Sampler& sampler, const Draw& job);
void draw(Gpu gpu, const Call& call, const Sampler& sampler, const Draw& job);

// A permutation of 0 to size - 1. Each swap is within 2^-64 of uniform, and up to 2^32 elements so
// is the whole. The swaps depend on each other, so there is no kernel for a GPU.
void permute(const Call& call, Span<int64_t> out);

}  // namespace falkor::kernels
