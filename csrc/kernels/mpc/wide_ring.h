// Vectors and matrices mod 2^128. No kernel branches on an element or indexes memory by one.
#pragma once

#include <vector>

#include "kernels/device.h"

namespace falkor::kernels {

// Two words, the low one first, so it is aligned as words are.
using Wide [[gnu::aligned(8)]] = __uint128_t;

// A vector, or with a stride of 0 one element that stands for all.
struct WideFactor {
  const Wide* data;
  size_t stride;
};

// The coefficient times the first `degree` factors.
struct WideTerm {
  Wide coefficient;
  size_t degree;
  WideFactor factors[2];
};

// Element by element, in one pass over `out`.
void sum_terms(Cpu cpu, const std::vector<WideTerm>& terms, Wide* out, size_t n);

// Shifts in zeros. `bits` is below 128.
void shift_right(Cpu cpu, const Wide* in, int bits, Wide* out, size_t n);

// Row-major: `left` is rows x inner, `right` inner x columns.
struct WideProduct {
  const Wide* left;
  const Wide* right;
  Wide* out;
  size_t rows;
  size_t inner;
  size_t columns;
};

void multiply_matrices(Cpu cpu, const WideProduct& job);

// Plane p has bit `first + p` of every element, 64 to a word and padded with zeros.
struct BitPlanes {
  const Wide* in;
  size_t n;
  int first;
  int count;
  uint64_t* planes;
};

void split_into_planes(Cpu cpu, const BitPlanes& job);

// The other way, for one plane: each element is 0 or 1.
void widen_plane(const uint64_t* plane, Wide* out, size_t n);

}  // namespace falkor::kernels
