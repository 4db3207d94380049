#include "kernels/cuda/single_key.cuh"
#include "kernels/random/legacy_blocks.h"

namespace falkor::kernels {
namespace {

using Legacy = LegacyBlocks<aes::bitsliced::ScalarPlane>;

__global__ void xor_blocks(const __grid_constant__ AesCtr job, bool aligned) {
  using aes::operator^;
  const cuda::SingleKey cipher(job.keys);
  const uint8_t* in = job.buffers.in;
  uint8_t* out = job.buffers.out;
  for (size_t block = cuda::first_item(); block * aes::kBlockBytes < job.bytes;
       block += cuda::item_stride()) {
    const uint4 stream = cipher.encrypt(job.counter + block);
    const size_t first = block * aes::kBlockBytes;
    if (aligned && first + aes::kBlockBytes <= job.bytes) {
      reinterpret_cast<uint4*>(out)[block] = reinterpret_cast<const uint4*>(in)[block] ^ stream;
      continue;
    }
    uint8_t bytes[aes::kBlockBytes];
    store(bytes, stream);
    FALKOR_UNROLL
    for (size_t i = 0; i < aes::kBlockBytes; ++i) {
      if (first + i < job.bytes) out[first + i] = in[first + i] ^ bytes[i];
    }
  }
}

__global__ void legacy_groups(const __grid_constant__ Legacy blocks) {
  for (size_t i = cuda::first_item(); i < blocks.groups(); i += cuda::item_stride()) blocks.run(i);
}

}  // namespace

void aes_ctr(Gpu gpu, const AesCtr& job) {
  const uintptr_t addresses =
      reinterpret_cast<uintptr_t>(job.buffers.in) | reinterpret_cast<uintptr_t>(job.buffers.out);
  cuda::launch(gpu, cuda::SingleKey::grid(job.bytes / aes::kBlockBytes), xor_blocks, job,
               addresses % aes::kBlockBytes == 0);
}

void legacy_cipher(Gpu gpu, const LegacyCipher& job) {
  Legacy blocks(job);
  cuda::launch(gpu, cuda::strided_grid(blocks.groups()), legacy_groups, blocks);
  wipe(blocks);
}

}  // namespace falkor::kernels
