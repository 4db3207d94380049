// Adds up a masked sum and its shares, checks the result, and decodes the mean, in one pass.
#pragma once

#include "kernels/payload.h"

namespace falkor::kernels {

struct OpenMean {
  std::vector<const uint64_t*> parts;  // each a payload and a trailer
  Segments means;                      // kFloat64, kFloat32 or kInt64
  int fraction_bits;
};

// The means are of use only if the sum is intact and its weight is positive.
struct Opened {
  int64_t weight;
  int64_t count;
  bool intact;
};

Opened open_mean(Cpu cpu, const OpenMean& job);

}  // namespace falkor::kernels
