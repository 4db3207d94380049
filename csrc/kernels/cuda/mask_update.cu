#include "kernels/cuda/launch.cuh"
#include "kernels/masking/mask_sum.h"
#include "kernels/masking/mask_update.h"

namespace falkor::kernels {
namespace {

template <class Numbers>
__global__ void encode(const Encoder encoder, Numbers numbers, size_t count, uint64_t* words,
                       uint32_t* refused) {
  bool all_fit = true;
  for (size_t i = cuda::first_item(); i < count; i += cuda::item_stride()) {
    const Encoded encoded = encoder(numbers[i]);
    words[i] = encoded.word;
    all_fit &= encoded.fits;
  }
  if (!all_fit) atomicOr(refused, 1U);
}

template <class Floats>
__global__ void encode_pairs(const PairEncoder encoder, Floats floats, size_t count,
                             size_t position, uint64_t* words, uint32_t* refused) {
  bool all_fit = true;
  for (size_t i = cuda::first_item(); 2 * i < count; i += cuda::item_stride()) {
    const Encoded encoded = (2 * i) + 1 < count
                                ? encoder(floats[2 * i], floats[(2 * i) + 1], position + i)
                                : encoder(floats[2 * i], position + i);
    words[i] = encoded.word;
    all_fit &= encoded.fits;
  }
  if (!all_fit) atomicOr(refused, 1U);
}

template <class Numbers>
void encode_segment(Gpu gpu, const MaskUpdate& job, size_t index, Numbers numbers) {
  const Segment& segment = job.segments[index];
  const cuda::Grid grid = cuda::strided_grid(segment.words());
  uint64_t* words = job.words.data + segment.position;
  if constexpr (kAreFloats<Numbers>) {
    if (segment.paired) {
      cuda::launch(gpu, grid, encode_pairs<Numbers>, job.pair_encoder, numbers, segment.size,
                   job.position + segment.position, words, job.refused + index);
      return;
    }
  }
  cuda::launch(gpu, grid, encode<Numbers>, job.encoder, numbers, segment.size, words,
               job.refused + index);
}

}  // namespace

// Three passes: a GPU's memory is several times as fast as its AES, so fusing them gains little.
void mask_update(Gpu gpu, const MaskUpdate& job) {
  for (size_t index = 0; index < job.segments.size(); ++index) {
    with_numbers(job.segments[index],
                 [&](auto numbers) { encode_segment(gpu, job, index, numbers); });
  }
  fold(gpu, {{job.words.data, job.words.size}, job.position, job.checksums, nullptr});
  mask_sum(gpu, {job.masks, job.position, job.words, Write::kAddToOutput});
}

}  // namespace falkor::kernels
