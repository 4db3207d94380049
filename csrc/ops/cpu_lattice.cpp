// Gives the schemas in falkor_torch/ops/lattice.py their CPU kernels.
#include <torch/library.h>

#include "kernels/lattice/packing.h"
#include "kernels/lattice/polynomials.h"
#include "ops/cpu_scope.h"
#include "ops/memory.h"
#include "ops/tensors.h"

namespace falkor::ops {
namespace {

using lattice::Ring;

// Primality is the caller's to check: without it results are wrong, but memory is safe.
Ring ring_of(at::IntArrayRef primes, int64_t degree) {
  TORCH_CHECK_VALUE(degree >= 8 && degree <= (1 << 20) && (degree & (degree - 1)) == 0,
                    "the degree must be a power of two from 8 to 2^20, not ", degree);
  TORCH_CHECK_VALUE(!primes.empty() && primes.size() <= lattice::kMostPrimes, "a ring has 1 to ",
                    lattice::kMostPrimes, " primes, not ", primes.size());
  Ring ring{static_cast<size_t>(degree), {}};
  for (const int64_t prime : primes) {
    TORCH_CHECK_VALUE(prime > 1 && prime >> 62 == 0 && static_cast<uint32_t>(prime) == 1,
                      "a prime must be below 2^62 and 1 mod 2^32, unlike ", prime);
    ring.moduli.push_back({static_cast<uint64_t>(prime)});
  }
  return ring;
}

size_t polynomials_in(const Ring& ring, const at::Tensor& batch) {
  const size_t words = read_words(batch).size;
  TORCH_CHECK_VALUE(words % ring.words() == 0, "a polynomial of this ring has ", ring.words(),
                    " words, which does not divide ", words);
  return words / ring.words();
}

lattice::Input input(const Ring& ring, const at::Tensor& batch) {
  return {read_words(batch).data, polynomials_in(ring, batch)};
}

lattice::Output output(const Ring& ring, const at::Tensor& batch) {
  return {write_words(batch).data, polynomials_in(ring, batch)};
}

const uint64_t* exactly(size_t count, const char* name, const at::Tensor& words) {
  TORCH_CHECK_VALUE(read_words(words).size == count, name, " must have ", count, " words, not ",
                    words.numel());
  return read_words(words).data;
}

const uint64_t* tables_of(const Ring& ring, const at::Tensor& tables) {
  return exactly(lattice::kTableRows * ring.words(), "the tables", tables);
}

const uint8_t* key_of(const at::Tensor& key) {
  TORCH_CHECK_VALUE(key.is_contiguous() && key.nbytes() == aes::kKeyBytes,
                    "a seed must have 32 bytes, not ", key.nbytes());
  check_storage(key);
  return static_cast<const uint8_t*>(key.const_data_ptr());
}

void fill_tables(at::IntArrayRef primes, int64_t degree, const at::Tensor& tables) {
  const Ring ring = ring_of(primes, degree);
  tables_of(ring, tables);
  lattice::fill_tables(ring, write_words(tables).data);
}

void transform(at::IntArrayRef primes, int64_t degree, const at::Tensor& tables,
               const at::Tensor& batch) {
  const Ring ring = ring_of(primes, degree);
  lattice::transform(CpuScope::where(), ring, tables_of(ring, tables), output(ring, batch));
}

void multiply(at::IntArrayRef primes, int64_t degree, const at::Tensor& tables,
              at::TensorList factors, const at::Tensor& out) {
  const Ring ring = ring_of(primes, degree);
  const lattice::Output result = output(ring, out);
  TORCH_CHECK_VALUE(!factors.empty() && factors.size() % 2 == 0, "factors must come in pairs");
  const auto factor = [&](size_t i) {
    const lattice::Input batch = input(ring, factors[i]);
    TORCH_CHECK_VALUE(batch.polynomials == 1 || batch.polynomials == result.polynomials,
                      "a factor must have 1 or ", result.polynomials, " polynomials, not ",
                      batch.polynomials);
    return batch;
  };
  std::vector<lattice::Product> products;
  for (size_t i = 0; i < factors.size(); i += 2) products.push_back({factor(i), factor(i + 1)});
  lattice::multiply(CpuScope::where(), ring, tables_of(ring, tables),
                    {products.data(), products.size()}, result);
}

bool accumulate(at::IntArrayRef primes, int64_t degree, const at::Tensor& total,
                const at::Tensor& part, bool subtract) {
  const Ring ring = ring_of(primes, degree);
  return lattice::accumulate(CpuScope::where(), ring, exactly(total.numel(), "a summand", part),
                             output(ring, total), subtract);
}

void add_scaled(at::IntArrayRef primes, int64_t degree, const at::Tensor& total,
                const at::Tensor& integers, at::IntArrayRef factor) {
  const Ring ring = ring_of(primes, degree);
  const lattice::Output batch = output(ring, total);
  TORCH_CHECK_VALUE(factor.size() == primes.size(), "a factor has a residue for each prime");
  lattice::add_scaled(CpuScope::where(), ring,
                      exactly(batch.polynomials * ring.degree, "the integers", integers),
                      reinterpret_cast<const uint64_t*>(factor.data()), batch);
}

void rescale(at::IntArrayRef primes, int64_t degree, const at::Tensor& batch, int64_t bits,
             bool nearest, const at::Tensor& out) {
  const Ring ring = ring_of(primes, degree);
  const lattice::Input source = input(ring, batch);
  TORCH_CHECK_VALUE(bits >= 0 && bits <= 64, "bits must be at most 64, not ", bits);
  exactly(source.polynomials * ring.degree, "the result", out);
  lattice::rescale(CpuScope::where(), ring, source, static_cast<int>(bits), nearest,
                   write_words(out).data);
}

void sample_uniform(at::IntArrayRef primes, int64_t degree, const at::Tensor& key, int64_t first,
                    const at::Tensor& out) {
  const Ring ring = ring_of(primes, degree);
  TORCH_CHECK_VALUE(first >= 0 && first >> 60 == 0, "first must be from 0 to 2^60, not ", first);
  lattice::sample_uniform(CpuScope::where(), ring, key_of(key), first, output(ring, out));
}

void sample_small(const at::Tensor& key, at::IntArrayRef thresholds, const at::Tensor& out) {
  TORCH_CHECK_VALUE(out.numel() % 8 == 0, "small integers are drawn in multiples of 8");
  lattice::sample_small(CpuScope::where(), key_of(key), {thresholds.data(), thresholds.size()},
                        write_words(out));
}

void check_packed(const at::Tensor& bytes, int64_t width, const at::Tensor& words) {
  TORCH_CHECK_VALUE(width >= 1 && width <= 8, "a number has 1 to 8 bytes, not ", width);
  TORCH_CHECK_VALUE(bytes.scalar_type() == at::kByte && bytes.is_contiguous() &&
                        bytes.numel() == width * words.numel(),
                    "packed numbers must be ", width * words.numel(), " contiguous bytes");
  check_storage(bytes);
}

void pack(const at::Tensor& words, int64_t width, const at::Tensor& bytes) {
  check_packed(bytes, width, words);
  lattice::pack(CpuScope::where(), read_words(words), width, bytes.mutable_data_ptr<uint8_t>());
}

void add_packed(const at::Tensor& total, const at::Tensor& bytes, int64_t width) {
  check_packed(bytes, width, total);
  lattice::add_packed(CpuScope::where(), bytes.const_data_ptr<uint8_t>(), width,
                      write_words(total));
}

at::Tensor empty_like_words(const at::Tensor& like, int64_t count) {
  TORCH_CHECK_VALUE(count >= 0, "a count must not be negative, unlike ", count);
  return empty_words(count, like.device());
}

}  // namespace

TORCH_LIBRARY_IMPL(falkor, CPU, library) {
  library.impl("lattice_empty", empty_like_words);
  library.impl("lattice_tables", fill_tables);
  library.impl("lattice_transform", transform);
  library.impl("lattice_multiply", multiply);
  library.impl("lattice_accumulate", accumulate);
  library.impl("lattice_add_scaled", add_scaled);
  library.impl("lattice_rescale", rescale);
  library.impl("lattice_uniform", sample_uniform);
  library.impl("lattice_small", sample_small);
  library.impl("lattice_pack", pack);
  library.impl("lattice_add_packed", add_packed);
}

}  // namespace falkor::ops
