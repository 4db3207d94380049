// AES over a buffer of any alignment. The keys are in host memory.
#pragma once

#include "aes/backend.h"
#include "kernels/device.h"

namespace falkor::kernels {

struct AesCtr {
  aes::RoundKeys keys;
  aes::Counter counter;
  aes::Buffers buffers;
  size_t bytes;
};

void aes_ctr(Cpu cpu, const AesCtr& job);
void aes_ctr(Gpu gpu, const AesCtr& job);

// torchcsprng's modes. Its counter starts at 0 and is little-endian.
enum class LegacyMode : uint8_t { kEcbEncrypt, kEcbDecrypt, kCtr };

// The two sizes round up to the same whole blocks. The input is padded with zeros, and the output
// is cut.
struct LegacyCipher {
  aes::RoundKeys keys;
  LegacyMode mode;
  aes::Buffers buffers;
  size_t in_bytes;
  size_t out_bytes;
};

void legacy_cipher(Cpu cpu, const LegacyCipher& job);
void legacy_cipher(Gpu gpu, const LegacyCipher& job);

}  // namespace falkor::kernels
