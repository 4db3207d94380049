// The sum of many AES-256-CTR streams, read as little-endian words mod 2^64.
#pragma once

#include "aes/backend.h"
#include "kernels/device.h"

namespace falkor::kernels {

using aes::Write;

// On a GPU, keys and IVs are aligned to 16 bytes and there are fewer than 2^31 of them.
struct MaskSum {
  aes::Streams streams;
  uint64_t offset;  // the stream word that lands in out[0]
  Span<uint64_t> out;
  Write write;
};

void mask_sum(Cpu cpu, const MaskSum& job);
void mask_sum(Gpu gpu, const MaskSum& job);

}  // namespace falkor::kernels
