#include "kernels/lattice/polynomials.h"

#include <atomic>

#include "kernels/lattice/each_row.h"

namespace falkor::lattice {
namespace {

Twiddles twiddles(const Ring& ring, const uint64_t* tables, size_t prime, bool inverse) {
  const uint64_t* first = tables + (((prime * kTableRows) + (inverse ? 2 : 0)) * ring.degree);
  return {first, first + ring.degree};
}

// A root of X^degree + 1, from the least number that is not a square.
uint64_t find_root(Modulus modulus, size_t degree) {
  uint64_t base = 2;
  while (modulus.power(base, modulus.prime / 2) == 1) ++base;
  return modulus.power(base, modulus.prime / (2 * degree));
}

uint64_t* fill_twiddles(Modulus modulus, uint64_t root, size_t degree, uint64_t* table) {
  uint64_t power = 1;
  for (size_t i = 0; i < degree; ++i, power = modulus.times(power, root)) {
    size_t reversed = 0;
    for (size_t bit = 1; bit < degree; bit *= 2) reversed = (2 * reversed) + (i / bit % 2);
    const Factor factor = modulus.factor(power);
    table[reversed] = factor.for_low;
    table[degree + reversed] = factor.for_high;
  }
  return table + (2 * degree);
}

}  // namespace

const RowKernels& row_kernels() {
#ifdef __x86_64__
  // Zen 2 and Skylake have AVX2 but only 128-bit AES, so the back end's width does not decide.
  static const bool kHasAvx2 = __builtin_cpu_supports("avx2");
  if (kHasAvx2 && &aes::backend() != &aes::kPortable) return kAvx2Rows;
#endif
  return kPortableRows;
}

void fill_tables(const Ring& ring, uint64_t* tables) {
  for (const Modulus modulus : ring.moduli) {
    const uint64_t root = find_root(modulus, ring.degree);
    tables = fill_twiddles(modulus, root, ring.degree, tables);
    tables = fill_twiddles(modulus, modulus.inverse(root), ring.degree, tables);
  }
}

void transform(Cpu cpu, const Ring& ring, const uint64_t* tables, Output batch) {
  const RowKernels& rows = row_kernels();
  for_each_row(cpu, ring, batch, [&](size_t /*polynomial*/, size_t prime, Row row) {
    rows.transform(ring.moduli[prime], twiddles(ring, tables, prime, false), row);
  });
}

void multiply(Cpu cpu, const Ring& ring, const uint64_t* tables, Span<const Product> products,
              Output out) {
  const RowKernels& rows = row_kernels();
  std::vector<Factor> scales;  // 2^64 / degree, for what the two steps leave behind
  scales.reserve(ring.moduli.size());
  for (const Modulus modulus : ring.moduli) {
    scales.push_back(modulus.factor((uint64_t{1} << 63) / (ring.degree / 2)));
  }
  for_each_row(cpu, ring, out, [&](size_t polynomial, size_t prime, Row row) {
    const auto row_of = [&](Input batch) {
      return batch.data + (polynomial % batch.polynomials * ring.words()) + (prime * ring.degree);
    };
    const Modulus modulus = ring.moduli[prime];
    for (const Product& term : products) {
      rows.multiply(modulus, row_of(term.left), row_of(term.right), row, &term != products.data);
    }
    rows.transform_back(modulus, twiddles(ring, tables, prime, true), scales[prime], row);
  });
}

bool accumulate(Cpu cpu, const Ring& ring, const uint64_t* part, Output total, bool subtract) {
  const RowKernels& rows = row_kernels();
  std::atomic<bool> reduced{true};
  for_each_row(cpu, ring, total, [&](size_t /*polynomial*/, size_t prime, Row row) {
    if (!rows.accumulate(ring.moduli[prime], part + (row.data - total.data), row, subtract)) {
      reduced = false;
    }
  });
  return reduced;
}

void add_scaled(Cpu cpu, const Ring& ring, const uint64_t* integers, const uint64_t* factor,
                Output total) {
  const RowKernels& rows = row_kernels();
  for_each_row(cpu, ring, total, [&](size_t polynomial, size_t prime, Row row) {
    const Modulus modulus = ring.moduli[prime];
    rows.add_scaled(modulus, integers + (polynomial * ring.degree), modulus.factor(factor[prime]),
                    modulus.times(factor[prime], uint64_t{1} << 63), row);
  });
}

}  // namespace falkor::lattice
