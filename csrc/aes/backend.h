// The CPU's AES implementations, behind one function table.
#pragma once

#include <string>
#include <vector>

#include "aes/round_keys.h"

namespace falkor::aes {

// AES-256-CTR streams: `count` keys of 32 bytes, and as many IVs of 16.
struct Streams {
  const uint8_t* keys;
  const uint8_t* ivs;
  size_t count;

  [[nodiscard]] Streams slice(size_t begin, size_t end) const {
    return {keys + (begin * kKeyBytes), ivs + (begin * kBlockBytes), end - begin};
  }
};

// `out` may be `in`.
struct Buffers {
  const uint8_t* in;
  uint8_t* out;

  Buffers operator+(size_t bytes) const { return {in + bytes, out + bytes}; }
};

enum class Write : uint8_t { kSum, kNegatedSum, kAddToOutput };

// No back end branches on a key or indexes memory by one.
struct Backend {
  const char* name;
  bool (*runs_here)();
  size_t vector_bits;  // the widest registers that it asks of the CPU

  // Sums `n` words of one or more streams, from their block `first_block` on, mod 2^64.
  void (*sum_streams)(Streams streams, uint64_t first_block, uint64_t* words, size_t n,
                      Write write);

  // CTR mode, with a key of any size.
  void (*xor_stream)(const RoundKeys& keys, Counter counter, Buffers buffers, size_t bytes);
};

extern const Backend kVaes512, kVaes256, kAesNi, kArmV8, kPortable;

// Those that this CPU can run, fastest first.
std::vector<const Backend*> usable_backends();

// The fastest, or the one that FALKOR_AES_BACKEND names. Throws if that one cannot run here.
const Backend& backend();

}  // namespace falkor::aes
