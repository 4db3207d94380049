// Two checksums that commute with addition, so that they still hold for a sum of vectors.
#pragma once

#include "aes/backend.h"
#include "kernels/device.h"

namespace falkor::kernels {

struct Checksums {
  uint64_t plain;     // sum of word[i]
  uint64_t weighted;  // sum of (i + 1) word[i], which also notices words out of place

  FALKOR_SHARED void add(uint64_t word, uint64_t position) {
    plain += word;
    weighted += (position + 1) * word;
  }

  // Safe between CPU threads.
  void add_atomically(const Checksums& other) {
    __atomic_fetch_add(&plain, other.plain, __ATOMIC_RELAXED);
    __atomic_fetch_add(&weighted, other.weighted, __ATOMIC_RELAXED);
  }
};

// Adds the checksums of `words` to `*checksums`. The same pass adds the words to `total`, unless
// that is null.
struct Fold {
  Span<const uint64_t> words;
  uint64_t position;  // of the first word in the whole vector
  Checksums* checksums;
  uint64_t* total;
};

void fold(Cpu cpu, const Fold& job);
void fold(Gpu gpu, const Fold& job);

// One CPU thread's share of a fold: a tile that starts at `position` in the whole vector.
Checksums fold_tile(const aes::Backend& backend, Span<const uint64_t> tile, uint64_t position,
                    uint64_t* total = nullptr);

}  // namespace falkor::kernels
