// Work on one polynomial modulo one prime, behind a function table with a copy for each back end.
//
// A row's length is a multiple of 8, and its residues are below the prime on entry and on exit.
// No function branches on a residue or indexes memory by one.
#pragma once

#include "kernels/device.h"
#include "kernels/lattice/modulus.h"

namespace falkor::lattice {

using kernels::Span;
using Row = Span<uint64_t>;

// Powers of a root of unity in bit-reversed order, as the two halves of their Factors.
struct Twiddles {
  const uint64_t* for_low;
  const uint64_t* for_high;
};

// What turns the residues x of an integer X into the mixed-radix digits of (scale X + offset) mod
// Q: digit j is scale[j] x[j] + offset[j] + the sum over i < j of carry[j][i] digit i.
struct Radix {
  size_t primes;
  Modulus moduli[kMostPrimes];
  Factor scale[kMostPrimes];
  uint64_t offset[kMostPrimes];
  Factor carry[kMostPrimes][kMostPrimes];

  // The result is (constant + the sum of weight[j] digit j) & mask.
  uint64_t constant;
  uint64_t weight[kMostPrimes];
  uint64_t mask;
};

struct RowKernels {
  // From coefficients to the values at the roots of X^n + 1, in an order of our own.
  void (*transform)(Modulus modulus, Twiddles roots, Row row);

  // Undoes that, but for a factor of n, and multiplies by `scale`.
  void (*transform_back)(Modulus modulus, Twiddles inverse_roots, Factor scale, Row row);

  // Writes left right / 2^64 to `out`, or adds it.
  void (*multiply)(Modulus modulus, const uint64_t* left, const uint64_t* right, Row out, bool add);

  // Returns whether all of `part` was below the prime, which alone need not hold on entry.
  bool (*accumulate)(Modulus modulus, const uint64_t* part, Row total, bool subtract);

  // Adds `factor` times signed words. `excess` is factor 2^63.
  void (*add_scaled)(Modulus modulus, const uint64_t* words, Factor factor, uint64_t excess,
                     Row total);

  // `residues` is a row for each prime.
  void (*weigh_digits)(const Radix& radix, const uint64_t* residues, Row out);

  // Keeps the bits of each word that the prime has, and returns whether all are then below it.
  bool (*cut_to_size)(Modulus modulus, Row row);

  // Replaces random words by small integers. Bit 0 gives the sign, and the magnitude is the number
  // of thresholds that the other bits exceed.
  void (*look_up)(Span<const int64_t> thresholds, Row row);
};

extern const RowKernels kAvx2Rows, kPortableRows;

inline uint64_t bits_of(Modulus modulus) { return ~uint64_t{0} >> __builtin_clzll(modulus.prime); }

}  // namespace falkor::lattice
