// Exact noise for differential privacy.
#pragma once

#include "aes/round_keys.h"
#include "kernels/device.h"

namespace falkor::kernels {

constexpr uint64_t kMaxNoiseDeviation = uint64_t{1} << 58;

// Each word is an integer y, drawn with a probability proportional to exp(-y^2 / (2 sigma^2)).
// The words depend on the key alone, whatever the CPU or the threads. They must never change: a
// server that gave other noise for a round that it had answered would let the two be averaged.
struct DiscreteGaussian {
  aes::RoundKeys keys;
  uint64_t sigma;     // from 1 to kMaxNoiseDeviation
  uint64_t position;  // of the first word among all that the key stands for
  Span<uint64_t> out;
};

void discrete_gaussian(Cpu cpu, const DiscreteGaussian& job);

}  // namespace falkor::kernels
