#include "kernels/cuda/launch.cuh"
#include "kernels/mask_sum.h"
#include "kernels/mask_update.h"

namespace falkor::kernels {
namespace {

template <class Number>
__global__ void encode(const Encoder encoder, const Number* numbers, size_t count, uint64_t* words,
                       uint32_t* refused) {
  bool all_fit = true;
  for (size_t i = cuda::first_item(); i < count; i += cuda::item_stride()) {
    const Encoded encoded = encoder(numbers[i]);
    words[i] = encoded.word;
    all_fit &= encoded.fits;
  }
  if (!all_fit) atomicOr(refused, 1U);
}

template <class Float>
__global__ void encode_pairs(const PairEncoder encoder, const Float* floats, size_t count,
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

__global__ void start_trailer(Trailer* trailer, uint64_t weight) { *trailer = {weight, 1, {0, 0}}; }

template <class Number>
void encode_segment(Gpu gpu, const MaskUpdate& job, size_t index, const Number* numbers) {
  const Segment& segment = job.segments[index];
  const cuda::Grid grid = cuda::strided_grid(segment.words());
  uint64_t* words = job.words + segment.position;
  if constexpr (kIsFloat<Number>) {
    if (segment.paired) {
      cuda::launch(gpu, grid, encode_pairs<Number>, job.pair_encoder, numbers, segment.size,
                   segment.position, words, job.refused + index);
      return;
    }
  }
  cuda::launch(gpu, grid, encode<Number>, job.encoder, numbers, segment.size, words,
               job.refused + index);
}

}  // namespace

// Three passes: a GPU's memory is several times as fast as its AES, so fusing them gains little.
void mask_update(Gpu gpu, const MaskUpdate& job) {
  for (size_t index = 0; index < job.segments.size(); ++index) {
    with_numbers(job.segments[index],
                 [&](const auto* numbers) { encode_segment(gpu, job, index, numbers); });
  }
  const size_t n = payload_words(job.segments);
  auto* trailer = reinterpret_cast<Trailer*>(job.words + n);
  cuda::launch(gpu, {1, 1, 0}, start_trailer, trailer, job.encoder.weight());
  fold(gpu, {{job.words, n + kCheckedTrailerWords}, &trailer->checksums, nullptr});
  mask_sum(gpu, {job.masks, 0, {job.words, n + kTrailerWords}, Write::kAddToOutput});
}

}  // namespace falkor::kernels
