// key || iv = PBKDF2-HMAC-SHA256(secret, salt, 1 iteration, 48 bytes), row by row.
#pragma once

#include "kernels/device.h"

namespace falkor::kernels {

constexpr size_t kSecretBytes = 48;
constexpr size_t kMaxSaltBytes = 51;  // what fits in one SHA-256 block with its index and padding

struct DeriveKeys {
  const uint8_t* secrets;
  const uint8_t* salts;
  size_t salt_bytes;
  size_t count;
  uint8_t* keys;
  uint8_t* ivs;
};

void derive_keys(Cpu cpu, const DeriveKeys& job);
void derive_keys(Gpu gpu, const DeriveKeys& job);

}  // namespace falkor::kernels
