#include "kernels/masking/mask_update.h"

#include "kernels/masking/mask_sum.h"
#include "kernels/parallel.h"

namespace falkor::kernels {
namespace {

// Returns whether all fit. `numbers` may be `words`.
template <class Numbers>
bool encode(Encoder encoder, Numbers numbers, size_t count, uint64_t* words) {
  uint64_t misfits = 0;
  for (size_t i = 0; i < count; ++i) {
    auto [word, fits] = encoder(numbers[i]);  // GCC 12 will not vectorise it if const
    words[i] = word;
    misfits += fits ? 0 : 1;
  }
  return misfits == 0;
}

// The same for `count` floats in pairs, of which the first makes the word at `position`.
template <class Floats>
bool encode_pairs(PairEncoder encoder, Floats floats, size_t count, size_t position,
                  uint64_t* words) {
  const size_t pairs = count / 2;
  uint64_t misfits = 0;
#pragma GCC ivdep  // each word overlaps only its own pair
  for (size_t i = 0; i < pairs; ++i) {
    auto [word, fits] = encoder(floats[2 * i], floats[(2 * i) + 1], position + i);
    words[i] = word;
    misfits += fits ? 0 : 1;
  }
  if (count % 2 == 0) return misfits == 0;
  const Encoded last = encoder(floats[count - 1], position + pairs);
  words[pairs] = last.word;
  return misfits == 0 && last.fits;
}

// Fills `count` of a segment's words, from `first` on.
template <class Numbers>
bool encode_piece(const MaskUpdate& job, const Segment& segment, Numbers numbers, size_t first,
                  size_t count) {
  const size_t place = segment.position + first;
  if constexpr (kAreFloats<Numbers>) {
    if (segment.paired) {
      return encode_pairs(job.pair_encoder, numbers + (2 * first),
                          std::min(2 * count, segment.size - (2 * first)), job.position + place,
                          job.words.data + place);
    }
  }
  return encode(job.encoder, numbers + first, count, job.words.data + place);
}

}  // namespace

// Each tile is encoded, checked and masked while it is in the cache, so memory sees it once.
void mask_update(Cpu cpu, const MaskUpdate& job) {
  const aes::Backend& backend = aes::backend();
  for_each_tile(cpu, job.words.size, kTileWords, [&](size_t begin, size_t end) {
    for_each_piece(job.segments, begin, end, [&](const Segment& s, size_t first, size_t count) {
      const bool fits = with_numbers(s, [&](auto numbers) {
        return vectorised(backend, [&] { return encode_piece(job, s, numbers, first, count); });
      });
      if (!fits) __atomic_store_n(job.refused + (&s - job.segments.data()), 1, __ATOMIC_RELAXED);
    });
    const Span<uint64_t> tile{job.words.data + begin, end - begin};
    const uint64_t position = job.position + begin;
    job.checksums->add_atomically(fold_tile(backend, {tile.data, tile.size}, position));
    backend.sum_streams(job.masks, position / 2, tile.data, tile.size, Write::kAddToOutput);
  });
}

}  // namespace falkor::kernels
