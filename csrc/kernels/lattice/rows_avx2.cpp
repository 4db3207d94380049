// The row kernels with AVX2.
#include "kernels/lattice/rows.h"

#ifdef __x86_64__
#include <immintrin.h>

// A region, as the lambdas in it would not inherit a function's attribute.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2")
#endif

namespace falkor::lattice {
namespace {

using Lanes = uint64_t __attribute__((vector_size(32)));

FALKOR_INLINE __m256i raw(Lanes x) { return reinterpret_cast<__m256i>(x); }

FALKOR_INLINE Lanes multiply_halves(Lanes a, Lanes b) {
  return reinterpret_cast<Lanes>(_mm256_mul_epu32(raw(a), raw(b)));
}

FALKOR_INLINE Lanes unless_negative(Lanes x, Lanes otherwise) {
  const auto first = reinterpret_cast<__m256d>(x);
  return reinterpret_cast<Lanes>(
      _mm256_blendv_pd(first, reinterpret_cast<__m256d>(otherwise), first));
}

FALKOR_INLINE void swap_pairs(Lanes& a, Lanes& b) {
  const __m256i x = raw(a), y = raw(b);
  a = reinterpret_cast<Lanes>(_mm256_permute2x128_si256(x, y, 0x20));
  b = reinterpret_cast<Lanes>(_mm256_permute2x128_si256(x, y, 0x31));
}

FALKOR_INLINE void swap_singles(Lanes& a, Lanes& b) {
  const __m256i x = raw(a), y = raw(b);
  a = reinterpret_cast<Lanes>(_mm256_unpacklo_epi64(x, y));
  b = reinterpret_cast<Lanes>(_mm256_unpackhi_epi64(x, y));
}

#include "kernels/lattice/entry_points.h"

}  // namespace

const RowKernels kAvx2Rows = kRows;

}  // namespace falkor::lattice

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
#endif
