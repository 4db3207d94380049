// Polynomials modulo X^n + 1 and a product Q of primes, in batches that threads share.
#pragma once

#include <vector>

#include "kernels/lattice/rows.h"

namespace falkor::lattice {

using kernels::Cpu;

// A polynomial is a row of `degree` residues for each prime. The degree is a power of two from 8.
struct Ring {
  size_t degree;
  std::vector<Modulus> moduli;

  [[nodiscard]] size_t words() const { return degree * moduli.size(); }
};

template <class Word>
struct Batch {
  Word* data;
  size_t polynomials;
};

using Input = Batch<const uint64_t>;
using Output = Batch<uint64_t>;

// Those that go with the AES back end in use.
const RowKernels& row_kernels();

// For each prime, the Twiddles of the transform and then of its inverse.
constexpr size_t kTableRows = 4;
void fill_tables(const Ring& ring, uint64_t* tables);

// In place, from coefficients to values.
void transform(Cpu cpu, const Ring& ring, const uint64_t* tables, Output batch);

// Each is in values, and is as long as the result or a single polynomial.
struct Product {
  Input left;
  Input right;
};

// The coefficients of a sum of products. `out` may be a factor of the first.
void multiply(Cpu cpu, const Ring& ring, const uint64_t* tables, Span<const Product> products,
              Output out);

// Returns whether every residue of `part` was below its prime. If not, `total` is spoilt.
bool accumulate(Cpu cpu, const Ring& ring, const uint64_t* part, Output total, bool subtract);

// Adds signed integers, one for each coefficient, times a factor that is given by its residues.
void add_scaled(Cpu cpu, const Ring& ring, const uint64_t* integers, const uint64_t* factor,
                Output total);

// Writes x t / Q mod t for each coefficient x, exactly rounded down or to nearest. t is 2^bits, or
// the last prime for 0 bits.
void rescale(Cpu cpu, const Ring& ring, Input batch, int bits, bool nearest, uint64_t* out);

// Polynomial `first` and those after it, of an endless uniform sequence for each 32-byte key.
void sample_uniform(Cpu cpu, const Ring& ring, const uint8_t* key, uint64_t first, Output out);

// Small integers from a key's stream. See RowKernels::look_up. `out` has a multiple of 8.
void sample_small(Cpu cpu, const uint8_t* key, Span<const int64_t> thresholds, Row out);

}  // namespace falkor::lattice
