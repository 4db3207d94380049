#include "kernels/mask_update.h"

#include "kernels/mask_sum.h"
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
  const size_t position = segment.position + first;
  if constexpr (kAreFloats<Numbers>) {
    if (segment.paired) {
      return encode_pairs(job.pair_encoder, numbers + (2 * first),
                          std::min(2 * count, segment.size - (2 * first)), position,
                          job.words + position);
    }
  }
  return encode(job.encoder, numbers + first, count, job.words + position);
}

}  // namespace

// Each tile is encoded, checked and masked while it is in the cache, so memory sees it once.
void mask_update(Cpu cpu, const MaskUpdate& job) {
  const aes::Backend& backend = aes::backend();
  const size_t n = payload_words(job.segments);
  Trailer trailer{job.encoder.weight(), 1, {}};

  for_each_tile(cpu, n, kTileWords, [&](size_t begin, size_t end) {
    for_each_piece(job.segments, begin, end, [&](const Segment& s, size_t first, size_t count) {
      const bool fits = with_numbers(s, [&](auto numbers) {
        return vectorised(backend, [&] { return encode_piece(job, s, numbers, first, count); });
      });
      if (!fits) __atomic_store_n(job.refused + (&s - job.segments.data()), 1, __ATOMIC_RELAXED);
    });
    trailer.checksums.add_atomically(fold_tile(backend, {job.words + begin, end - begin}, begin));
    backend.sum_streams(job.masks, begin / 2, job.words + begin, end - begin, Write::kAddToOutput);
  });

  trailer.checksums.add(trailer.weight, n);
  trailer.checksums.add(trailer.count, n + 1);
  store(job.words + n, trailer);
  mask_sum(cpu, {job.masks, n, {job.words + n, kTrailerWords}, Write::kAddToOutput});
}

}  // namespace falkor::kernels
