// The GPU baseline for the generator: AES a byte at a time with its S-box in constant memory, as in
// tiny-AES-c and torchcsprng. Unlike theirs, its key is expanded only once, which favours it.
#include "aes/tables.cuh"
#include "kernels/cuda/launch.cuh"

namespace {

using falkor::aes::RoundKeys;
namespace cuda = falkor::kernels::cuda;

struct SBox {
  uint8_t byte[256];
};

constexpr SBox make_sbox() noexcept {
  const falkor::aes::RoundTable table = falkor::aes::make_round_table();
  SBox sbox{};
  for (int x = 0; x < 256; ++x) sbox.byte[x] = static_cast<uint8_t>(table.column[x] >> 8);
  return sbox;
}

__constant__ const SBox kSBox = make_sbox();

__device__ uint8_t doubled(uint8_t x) { return (x << 1) ^ ((x >> 7) * 0x1b); }

__global__ void encrypt_counters(const __grid_constant__ RoundKeys keys, uint4* out,
                                 size_t blocks) {
  for (size_t block = cuda::first_item(); block < blocks; block += cuda::item_stride()) {
    uint8_t state[16], shifted[16];
    falkor::store(state, falkor::aes::to_block({0, block}));
    for (int round = 0; round <= keys.rounds; ++round) {
      if (round > 0) {
        FALKOR_UNROLL
        for (int i = 0; i < 16; ++i) shifted[i] = kSBox.byte[state[(i + (4 * (i % 4))) % 16]];
        FALKOR_UNROLL
        for (int i = 0; i < 16; ++i) {
          const uint8_t* column = shifted + (i - (i % 4));
          const uint8_t all = column[0] ^ column[1] ^ column[2] ^ column[3];
          const uint8_t mixed = all ^ doubled(shifted[i] ^ column[(i + 1) % 4]);
          state[i] = shifted[i] ^ (round < keys.rounds ? mixed : 0);
        }
      }
      FALKOR_UNROLL
      for (int i = 0; i < 16; ++i) state[i] ^= keys.columns[round][i / 4] >> (8 * (i % 4));
    }
    out[block] = falkor::load<uint4>(state);
  }
}

}  // namespace

// The AES-256-CTR stream for a zero IV.
extern "C" void keystream(const uint8_t* key, uint4* out, size_t blocks, cudaStream_t stream) {
  cuda::launch({stream}, cuda::strided_grid(blocks), encrypt_counters, RoundKeys(key, 32), out,
               blocks);
}
