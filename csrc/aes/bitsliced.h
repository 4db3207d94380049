// AES rounds on eight blocks at once, with no table to index by a secret.
//
// Byte j of plane k holds bit k of byte j of every block. A Plane is four uint32_t with elementwise
// operators, so each element is a column.
#pragma once

#include "aes/counter.h"
#include "aes/sbox_circuit.h"

namespace falkor::aes::bitsliced {

constexpr size_t kBlocks = 8;

#ifndef __CUDACC__
using VectorPlane = uint32_t __attribute__((vector_size(kBlockBytes)));
#endif

// For a GPU, which has no vector types.
struct ScalarPlane {
  uint32_t column[4];

  FALKOR_SHARED uint32_t operator[](int i) const { return column[i]; }

#define FALKOR_EACH_COLUMN(signature, expression)                \
  FALKOR_SHARED ScalarPlane signature const {                    \
    ScalarPlane result;                                          \
    FALKOR_UNROLL                                                \
    for (int i = 0; i < 4; ++i) result.column[i] = (expression); \
    return result;                                               \
  }
  FALKOR_EACH_COLUMN(operator^(ScalarPlane other), column[i] ^ other[i])
  FALKOR_EACH_COLUMN(operator&(ScalarPlane other), column[i] & other[i])
  FALKOR_EACH_COLUMN(operator&(uint32_t mask), column[i] & mask)
  FALKOR_EACH_COLUMN(operator<<(int bits), column[i] << bits)
  FALKOR_EACH_COLUMN(operator>>(int bits), column[i] >> bits)
  FALKOR_EACH_COLUMN(operator~(), ~column[i])
#undef FALKOR_EACH_COLUMN
};

template <class Plane>
struct Planes {
  Plane bit[8];

  FALKOR_SHARED Planes operator^(Planes other) const {
    FALKOR_UNROLL
    for (int k = 0; k < 8; ++k) other.bit[k] = other.bit[k] ^ bit[k];
    return other;
  }
};

// Turns eight blocks into eight planes, and back.
template <class Plane>
FALKOR_SHARED Planes<Plane> transpose(Planes<Plane> planes) {
  constexpr uint32_t kLowHalves[] = {0x55555555, 0x33333333, 0x0f0f0f0f};
  FALKOR_UNROLL
  for (int level = 0; level < 3; ++level) {
    const int step = 1 << level;
    FALKOR_UNROLL
    for (int k = 0; k < 8; ++k) {
      if ((k & step) != 0) continue;
      const Plane moved = ((planes.bit[k] >> step) ^ planes.bit[k | step]) & kLowHalves[level];
      planes.bit[k | step] = planes.bit[k | step] ^ moved;
      planes.bit[k] = planes.bit[k] ^ (moved << step);
    }
  }
  return planes;
}

template <class Plane>
FALKOR_SHARED Planes<Plane> shift_rows(Planes<Plane> planes) {
  FALKOR_UNROLL
  for (Plane& p : planes.bit) {
    p = p ^ ((p ^ Plane{p[2], p[3], p[0], p[1]}) & 0xffff0000);
    p = p ^ ((p ^ Plane{p[1], p[2], p[3], p[0]}) & 0xff00ff00);
  }
  return planes;
}

template <class Plane>
FALKOR_SHARED Planes<Plane> substitute_and_shift_rows(Planes<Plane> planes) {
  substitute(planes.bit);
  return shift_rows(planes);
}

template <class Plane>
FALKOR_SHARED Plane rotate_rows(Plane p, int rows) {
  return (p >> (8 * rows)) ^ (p << (32 - (8 * rows)));
}

// Row r becomes 2(a[r] + a[r+1]) + a[r+1] + a[r+2] + a[r+3].
template <class Plane>
FALKOR_SHARED Planes<Plane> mix_columns(Planes<Plane> planes) {
  constexpr unsigned kReduction = 0x1b;
  Plane pairs[8];
  FALKOR_UNROLL
  for (int k = 0; k < 8; ++k) pairs[k] = planes.bit[k] ^ rotate_rows(planes.bit[k], 1);
  FALKOR_UNROLL
  for (int k = 0; k < 8; ++k) {
    Plane mixed = planes.bit[k] ^ pairs[k] ^ rotate_rows(pairs[k], 2);
    if (k > 0) mixed = mixed ^ pairs[(k + 7) % 8];
    planes.bit[k] = ((kReduction >> k) & 1) != 0 ? mixed ^ pairs[7] : mixed;
  }
  return planes;
}

// The inverse of the S-box's affine map.
template <class Plane>
FALKOR_SHARED Planes<Plane> undo_affine(const Planes<Plane>& planes) {
  Planes<Plane> result;
  FALKOR_UNROLL
  for (int k = 0; k < 8; ++k) {
    const Plane sum = planes.bit[(k + 2) % 8] ^ planes.bit[(k + 5) % 8] ^ planes.bit[(k + 7) % 8];
    result.bit[k] = k == 0 || k == 2 ? ~sum : sum;
  }
  return result;
}

// The field inverse undoes itself, and ShiftRows and MixColumns have order 4.
template <class Plane>
FALKOR_SHARED Planes<Plane> undo_substitute_and_shift_rows(const Planes<Plane>& planes) {
  return shift_rows(shift_rows(undo_affine(substitute_and_shift_rows(undo_affine(planes)))));
}

template <class Plane>
FALKOR_SHARED Planes<Plane> undo_mix_columns(const Planes<Plane>& planes) {
  return mix_columns(mix_columns(mix_columns(planes)));
}

}  // namespace falkor::aes::bitsliced
