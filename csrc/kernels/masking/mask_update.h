// A range of a client's upload: its encoded numbers, plus one mask for each server.
#pragma once

#include "kernels/masking/fixed_point.h"

namespace falkor::kernels {

// A segment whose numbers are as wide as their encoding may lie in its own place in `words`, and is
// then encoded there.
struct MaskUpdate {
  Segments segments;
  Encoder encoder;
  PairEncoder pair_encoder;  // for paired segments
  aes::Streams masks;
  uint64_t position;     // of the first word in the whole upload, which must be even
  Span<uint64_t> words;  // any beyond the segments are masked as they are
  Checksums* checksums;  // to which those of the unmasked words are added
  uint32_t* refused;     // a flag for each segment, set if a number in it does not fit; starts at 0
};

void mask_update(Cpu cpu, const MaskUpdate& job);
void mask_update(Gpu gpu, const MaskUpdate& job);

}  // namespace falkor::kernels
