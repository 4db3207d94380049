// Adds up a range of a masked sum and of its shares, and decodes the mean, in one pass.
#pragma once

#include "kernels/masking/payload.h"

namespace falkor::kernels {

struct OpenMean {
  std::vector<const uint64_t*> parts;  // each with the words of all the means
  Segments means;                      // kFloat64, kFloat32 or kInt64
  uint64_t position;                   // of the first word in the whole vector
  int fraction_bits;
  int64_t weight;  // if it is not positive, the means are left as they are
  int64_t clients;
};

// Returns the checksums of the sum.
Checksums open_mean(Cpu cpu, const OpenMean& job);

}  // namespace falkor::kernels
