#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/warp_sum.cuh"
#include "kernels/masking/checksum.h"

namespace falkor::kernels {
namespace {

__global__ void fold_words(const Fold job) {
  Checksums own{};
  for (size_t i = cuda::first_item(); i < job.words.size; i += cuda::item_stride()) {
    const uint64_t word = job.words.data[i];
    own.add(word, job.position + i);
    if (job.total != nullptr) job.total[i] += word;
  }
  const Checksums warp{cuda::warp_sum(own.plain), cuda::warp_sum(own.weighted)};
  if (threadIdx.x % warpSize != 0) return;
  cuda::atomic_add(&job.checksums->plain, warp.plain);
  cuda::atomic_add(&job.checksums->weighted, warp.weighted);
}

}  // namespace

void fold(Gpu gpu, const Fold& job) {
  cuda::launch(gpu, cuda::strided_grid(job.words.size), fold_words, job);
}

}  // namespace falkor::kernels
