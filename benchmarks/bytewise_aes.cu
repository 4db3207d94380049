// The GPU baseline for the generator. Unlike torchcsprng's, its key is expanded only once, which
// favours it.
#include "bytewise_aes.cuh"
#include "kernels/cuda/launch.cuh"

namespace falkor::baselines {
namespace {

namespace cuda = kernels::cuda;

__global__ void encrypt_counters(const __grid_constant__ Schedule schedule, uint4* out,
                                 size_t blocks) {
  for (size_t block = cuda::first_item(); block < blocks; block += cuda::item_stride()) {
    out[block] = BytewiseAes::encrypt(aes::to_block({0, block}), schedule);
  }
}

}  // namespace

// The AES-256-CTR stream for a zero IV.
extern "C" void keystream(const uint8_t* key, uint4* out, size_t blocks, cudaStream_t stream) {
  const auto schedule = load<Schedule>(aes::RoundKeys(key, aes::kKeyBytes).columns);
  cuda::launch({stream}, cuda::strided_grid(blocks), encrypt_counters, schedule, out, blocks);
}

}  // namespace falkor::baselines
