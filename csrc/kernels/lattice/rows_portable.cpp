// The row kernels for any CPU.
#include "kernels/lattice/rows.h"

namespace falkor::lattice {
namespace {

using Lanes = uint64_t __attribute__((vector_size(32)));

FALKOR_INLINE Lanes multiply_halves(Lanes a, Lanes b) {
  return (a & 0xffffffff) * (b & 0xffffffff);
}

FALKOR_INLINE Lanes unless_negative(Lanes x, Lanes otherwise) {
  return x ^ ((x ^ otherwise) & -(x >> 63));
}

FALKOR_INLINE void swap_pairs(Lanes& a, Lanes& b) {
  const Lanes x = a, y = b;
  a = Lanes{x[0], x[1], y[0], y[1]};
  b = Lanes{x[2], x[3], y[2], y[3]};
}

FALKOR_INLINE void swap_singles(Lanes& a, Lanes& b) {
  const Lanes x = a, y = b;
  a = Lanes{x[0], y[0], x[2], y[2]};
  b = Lanes{x[1], y[1], x[3], y[3]};
}

#include "kernels/lattice/entry_points.h"

}  // namespace

const RowKernels kPortableRows = kRows;

}  // namespace falkor::lattice
