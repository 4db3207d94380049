// A client's whole upload: its encoded update and trailer, plus one mask for each server.
#pragma once

#include "kernels/fixed_point.h"

namespace falkor::kernels {

// A segment whose numbers are as wide as their encoding may lie in its own place in `words`, and is
// then encoded there.
struct MaskUpdate {
  Segments segments;
  Encoder encoder;
  PairEncoder pair_encoder;  // for paired segments
  aes::Streams masks;
  uint64_t* words;    // the payload, then the trailer
  uint32_t* refused;  // a flag for each segment, set if a number in it does not fit; starts at 0
};

void mask_update(Cpu cpu, const MaskUpdate& job);
void mask_update(Gpu gpu, const MaskUpdate& job);

}  // namespace falkor::kernels
