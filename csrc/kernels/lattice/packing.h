// Numbers modulo 2^(8 width), sent as their `width` low bytes.
#pragma once

#include "kernels/device.h"

namespace falkor::lattice {

void pack(kernels::Cpu cpu, kernels::Span<const uint64_t> words, size_t width, uint8_t* bytes);

// Only the low `width` bytes of each total mean anything afterwards.
void add_packed(kernels::Cpu cpu, const uint8_t* bytes, size_t width,
                kernels::Span<uint64_t> total);

}  // namespace falkor::lattice
