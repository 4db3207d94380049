// Random polynomials from AES-256-CTR.
#include "kernels/lattice/each_row.h"

namespace falkor::lattice {
namespace {

// The words of a key's stream for the counters that start with `number`.
class Stream {
 public:
  Stream(const aes::Backend& backend, const uint8_t* key, uint64_t number)
      : backend_(backend), key_(key) {
    store(iv_, __builtin_bswap64(number));
  }

  // `position` is even.
  void read(size_t position, Row out) const {
    backend_.sum_streams({key_, iv_, 1}, position / 2, out.data, out.size, aes::Write::kSum);
  }

 private:
  const aes::Backend& backend_;
  const uint8_t* key_;
  uint8_t iv_[aes::kBlockBytes] = {};
};

// Takes the replacements from the stream past the row. The branches show only which words were
// thrown away, and nothing about those that are kept.
void replace_rejected(const Stream& stream, Modulus modulus, Row row) {
  constexpr size_t kSpares = 64;
  uint64_t spares[kSpares] = {};
  size_t used = 0;
  for (uint64_t& word : row) {
    for (; word >= modulus.prime; ++used) {
      if (used % kSpares == 0) stream.read(row.size + used, {spares, kSpares});
      word = spares[used % kSpares] & bits_of(modulus);
    }
  }
  wipe(spares);
}

}  // namespace

void sample_uniform(Cpu cpu, const Ring& ring, const uint8_t* key, uint64_t first, Output out) {
  const aes::Backend& backend = aes::backend();
  const RowKernels& rows = row_kernels();
  for_each_row(cpu, ring, out, [&](size_t polynomial, size_t prime, Row row) {
    const Stream stream(backend, key, ((first + polynomial) * kMostPrimes) + prime);
    stream.read(0, row);
    const Modulus modulus = ring.moduli[prime];
    if (!rows.cut_to_size(modulus, row)) replace_rejected(stream, modulus, row);
  });
}

void sample_small(Cpu cpu, const uint8_t* key, Span<const int64_t> thresholds, Row out) {
  const RowKernels& rows = row_kernels();
  const Stream stream(aes::backend(), key, 0);
  kernels::for_each_tile(cpu, out.size, kernels::kTileWords, [&](size_t begin, size_t end) {
    const Row tile{out.data + begin, end - begin};
    stream.read(begin, tile);
    rows.look_up(thresholds, tile);
  });
}

}  // namespace falkor::lattice
