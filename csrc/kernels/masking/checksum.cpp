#include "kernels/masking/checksum.h"

#include "kernels/parallel.h"

namespace falkor::kernels {

Checksums fold_tile(const aes::Backend& backend, Span<const uint64_t> tile, uint64_t position,
                    uint64_t* total) {
  return vectorised(backend, [=] {
    constexpr size_t kLanes = 4;
    using Lanes = uint64_t __attribute__((vector_size(kLanes * sizeof(uint64_t))));
    const size_t whole = tile.size - (tile.size % kLanes);

    // A sum of running sums weights each word by its distance from the end, with no multiply.
    Lanes sums{}, sums_of_sums{};
    for (size_t i = 0; i < whole; i += kLanes) {
      const auto words = load<Lanes>(tile.data + i);
      if (total != nullptr) store(total + i, load<Lanes>(total + i) + words);
      sums += words;
      sums_of_sums += sums;
    }
    Checksums checksums{};
    for (size_t lane = 0; lane < kLanes; ++lane) {
      checksums.add(sums[lane], position + whole + lane);
      checksums.weighted -= kLanes * sums_of_sums[lane];
    }
    for (size_t i = whole; i < tile.size; ++i) {
      checksums.add(tile.data[i], position + i);
      if (total != nullptr) total[i] += tile.data[i];
    }
    return checksums;
  });
}

void fold(Cpu cpu, const Fold& job) {
  const aes::Backend& backend = aes::backend();
  for_each_tile(cpu, job.words.size, 2 * kTileWords, [&](size_t begin, size_t end) {
    uint64_t* total = job.total == nullptr ? nullptr : job.total + begin;
    job.checksums->add_atomically(
        fold_tile(backend, {job.words.data + begin, end - begin}, job.position + begin, total));
  });
}

}  // namespace falkor::kernels
