// Bitsliced AES for CPUs with no AES instructions. It has no table to index by a secret.
#include "aes/sbox_circuit.h"

#define FALKOR_ISA
#include "aes/entry_points.h"

namespace falkor::aes {
namespace {

// Byte j of plane k holds bit k of byte j of eight blocks. Each element is then a column.
using Plane = uint32_t __attribute__((vector_size(kBlockBytes)));

struct Planes {
  Plane bit[8];
};

// Turns eight blocks into eight planes, and back.
FALKOR_INLINE Planes transpose(Planes planes) {
  constexpr uint32_t kLowHalves[] = {0x55555555, 0x33333333, 0x0f0f0f0f};
  FALKOR_UNROLL
  for (int level = 0; level < 3; ++level) {
    const int step = 1 << level;
    FALKOR_UNROLL
    for (int k = 0; k < 8; ++k) {
      if ((k & step) != 0) continue;
      const Plane moved = ((planes.bit[k] >> step) ^ planes.bit[k + step]) & kLowHalves[level];
      planes.bit[k + step] ^= moved;
      planes.bit[k] ^= moved << step;
    }
  }
  return planes;
}

FALKOR_INLINE Planes substitute_and_shift_rows(Planes planes) {
  substitute(planes.bit);
  FALKOR_UNROLL
  for (Plane& p : planes.bit) {
    p ^= (p ^ Plane{p[2], p[3], p[0], p[1]}) & 0xffff0000;
    p ^= (p ^ Plane{p[1], p[2], p[3], p[0]}) & 0xff00ff00;
  }
  return planes;
}

FALKOR_INLINE Plane rotate_rows(Plane p, int rows) {
  return (p >> (8 * rows)) | (p << (32 - (8 * rows)));
}

// Row r becomes 2(a[r] + a[r+1]) + a[r+1] + a[r+2] + a[r+3].
FALKOR_INLINE Planes mix_columns(Planes planes) {
  constexpr unsigned kReduction = 0x1b;
  Plane pairs[8];
  FALKOR_UNROLL
  for (int k = 0; k < 8; ++k) pairs[k] = planes.bit[k] ^ rotate_rows(planes.bit[k], 1);
  FALKOR_UNROLL
  for (int k = 0; k < 8; ++k) {
    planes.bit[k] ^= pairs[k] ^ rotate_rows(pairs[k], 2);
    if (k > 0) planes.bit[k] ^= pairs[k - 1];
    if (((kReduction >> k) & 1) != 0) planes.bit[k] ^= pairs[7];
  }
  return planes;
}

struct Bitsliced {
  using Vector = uint64_t __attribute__((vector_size(sizeof(Planes))));
  static constexpr size_t kInFlight = 1;

  static Vector broadcast(Block block) {
    const auto b = Plane(block);
    return bit_cast<Vector>(Planes{{b, b, b, b, b, b, b, b}});
  }
  static Vector shuffle(const Vector& bytes, const Vector& order) {
    const auto* from = reinterpret_cast<const uint8_t*>(&bytes);
    const auto* index = reinterpret_cast<const uint8_t*>(&order);
    uint8_t to[sizeof(Vector)];
    for (size_t i = 0; i < sizeof to; ++i) {
      to[i] = index[i] < kBlockBytes ? from[i - (i % kBlockBytes) + index[i]] : 0;
    }
    return load<Vector>(to);
  }
  static Vector round_key(const Vector& key) {
    return bit_cast<Vector>(transpose(bit_cast<Planes>(key)));
  }
  static Vector first(const Vector& blocks, const Vector& key) { return round_key(blocks) ^ key; }
  static Vector round(const Vector& state, const Vector& /*before*/, const Vector& after) {
    return bit_cast<Vector>(mix_columns(substitute_and_shift_rows(bit_cast<Planes>(state)))) ^
           after;
  }
  static Vector last(const Vector& state, const Vector& /*before*/, const Vector& after) {
    return round_key(bit_cast<Vector>(substitute_and_shift_rows(bit_cast<Planes>(state))) ^ after);
  }
};

}  // namespace

const Backend kPortable = make_backend<Bitsliced>("portable", [] { return true; }, 128);

}  // namespace falkor::aes
