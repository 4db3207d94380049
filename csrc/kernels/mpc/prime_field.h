// The linear algebra of secret sharing, modulo one of the lattice kernels' primes.
#pragma once

#include "kernels/device.h"
#include "kernels/lattice/modulus.h"

namespace falkor::field {

using kernels::Cpu;
using kernels::Span;
using lattice::Modulus;

template <class Word>
struct Matrix {
  Word* data;
  size_t rows;
  size_t columns;

  [[nodiscard]] Word* row(size_t index) const { return data + (index * columns); }
};

// Row i gets the weights that take a polynomial's values at `known` to its value at wanted[i].
// The points are public, below the prime, and those in `known` are distinct.
void lagrange(Modulus modulus, Span<const uint64_t> known, Span<const uint64_t> wanted,
              Matrix<uint64_t> weights);

// out = weights x values, reduced. The weights are public. The values may be any words, and
// nothing branches on them.
void combine(Cpu cpu, Modulus modulus, Matrix<const uint64_t> weights,
             Matrix<const uint64_t> values, Matrix<uint64_t> out);

}  // namespace falkor::field
