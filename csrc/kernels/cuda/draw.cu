#include "kernels/cuda/single_key.cuh"
#include "kernels/random/draw.h"

namespace falkor::kernels {
namespace {

// What a thread does at a time: whole blocks of keystream, and whole groups of values.
template <class S>
struct Step {
  static constexpr size_t kBlocks = ceil_div(sizeof(typename S::Bits), aes::kBlockBytes);
  static constexpr size_t kGroups = kBlocks * aes::kBlockBytes / sizeof(typename S::Bits);
  static constexpr size_t kValues = kGroups * S::kValues;
};

template <class S>
__global__ void draw_direct(const __grid_constant__ aes::RoundKeys keys, uint64_t call,
                            const S sampler, const Draw job) {
  constexpr size_t kBlocks = Step<S>::kBlocks, kValues = Step<S>::kValues;
  const cuda::SingleKey cipher(keys);
  for (size_t step = cuda::first_item(); step * kValues < job.size; step += cuda::item_stride()) {
    uint4 stream[kBlocks];
    FALKOR_UNROLL
    for (size_t i = 0; i < kBlocks; ++i) stream[i] = cipher.encrypt({call, (step * kBlocks) + i});
    typename S::Bits bits[Step<S>::kGroups];
    typename S::Value values[kValues];
    store(bits, stream);
    FALKOR_UNROLL
    for (size_t i = 0; i < Step<S>::kGroups; ++i) sampler(bits[i], values + (i * S::kValues));
    const size_t first = step * kValues;
    FALKOR_UNROLL
    for (size_t i = 0; i < kValues; ++i) {
      if (first + i < job.size) job.out.write(first + i, values + i, 1);
    }
  }
}

template <class S>
__global__ void draw_by_rejection(const __grid_constant__ aes::RoundKeys keys, uint64_t call,
                                  const S sampler, const Draw job) {
  const cuda::SingleKey cipher(keys);
  for (size_t i = cuda::first_item(); i < job.size; i += cuda::item_stride()) {
    double parameters[S::kParameters], value = 0;
    job.read_parameters(i, parameters);
    uint64_t block = i;
    while (
        !attempt(sampler, parameters, bit_cast<TwoWords>(cipher.encrypt({call, block})), value)) {
      block += kBlocksPerAttempt;
    }
    job.out.write(i, &value, 1);
  }
}

template <class S>
void launch_draw(Gpu gpu, const Call& call, const S& sampler, const Draw& job) {
  aes::RoundKeys keys(call.key, sizeof call.key);
  if constexpr (kRejects<S>) {
    cuda::launch(gpu, cuda::SingleKey::grid(job.size), draw_by_rejection<S>, keys, call.number,
                 sampler, job);
  } else {
    using Laid = decltype(laid_out(sampler));
    const size_t blocks = job.size / Step<Laid>::kValues * Step<Laid>::kBlocks;
    cuda::launch(gpu, cuda::SingleKey::grid(blocks), draw_direct<Laid>, keys, call.number,
                 laid_out(sampler), job);
  }
  wipe(keys);
}

}  // namespace

void draw(Gpu gpu, const Call& call, const Sampler& sampler, const Draw& job) {
  std::visit([&](const auto& chosen) { launch_draw(gpu, call, chosen, job); }, sampler);
}

}  // namespace falkor::kernels
