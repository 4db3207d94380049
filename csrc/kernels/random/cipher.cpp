#include "kernels/random/cipher.h"

#include "kernels/parallel.h"
#include "kernels/random/legacy_blocks.h"

namespace falkor::kernels {

void aes_ctr(Cpu cpu, const AesCtr& job) {
  constexpr size_t kTileBytes = size_t{256} * 1024;
  const aes::Backend& backend = aes::backend();
  for_each_tile(cpu, job.bytes, kTileBytes, [&](size_t begin, size_t end) {
    backend.xor_stream(job.keys, job.counter + (begin / aes::kBlockBytes), job.buffers + begin,
                       end - begin);
  });
}

void legacy_cipher(Cpu cpu, const LegacyCipher& job) {
  constexpr size_t kTileGroups = 128;
  LegacyBlocks<aes::bitsliced::VectorPlane> blocks(job);
  for_each_tile(cpu, blocks.groups(), kTileGroups, [&](size_t begin, size_t end) {
    for (size_t group = begin; group < end; ++group) blocks.run(group);
  });
  wipe(blocks);
}

}  // namespace falkor::kernels
