// The functions of RowKernels, for any back end. See lanes.h.
#pragma once

#include "kernels/lattice/lanes.h"
#include "kernels/lattice/transform.h"

inline void multiply(Modulus modulus, const uint64_t* left, const uint64_t* right, Row out,
                     bool add) {
  const Field field(modulus);
  for (size_t i = 0; i < out.size; i += kLanes) {
    const Lanes product = field.product(read(left + i), read(right + i));
    write(out.data + i, add ? field.reduce(product + read(out.data + i)) : product);
  }
}

inline bool accumulate(Modulus modulus, const uint64_t* part, Row total, bool subtract) {
  const Field field(modulus);
  Lanes below = ~Lanes{};
  for (size_t i = 0; i < total.size; i += kLanes) {
    const Lanes x = read(part + i);
    below &= (x - field.p) & ~x;
    write(total.data + i, field.reduce(read(total.data + i) + (subtract ? field.p - x : x)));
  }
  return all_negative(below);
}

inline void add_scaled(Modulus modulus, const uint64_t* words, Factor factor, uint64_t excess,
                       Row total) {
  const Field field(modulus);
  const Factors w = spread(factor);
  for (size_t i = 0; i < total.size; i += kLanes) {
    const Lanes raised = read(words + i) ^ (uint64_t{1} << 63);
    const Lanes lowered = add_if_negative(read(total.data + i) - excess, field.p);
    write(total.data + i, field.add_times(lowered, raised, w));
  }
}

// Short passes over a tile in L1 keep many lanes in flight, which one chain of digits would not.
inline void weigh_digits(const Radix& radix, const uint64_t* residues, Row out) {
  constexpr size_t kTile = 128;
  uint64_t digits[kMostPrimes][kTile];
  for (size_t start = 0; start < out.size; start += kTile) {
    const size_t size = smaller(kTile, out.size - start);
    uint64_t* result = out.data + start;
    for (size_t j = 0; j < radix.primes; ++j) {
      const Field field(radix.moduli[j]);
      const uint64_t* x = residues + (j * out.size) + start;
      const Lanes offset = spread(radix.offset[j]);
      const Factors scale = spread(radix.scale[j]);
      for (size_t i = 0; i < size; i += kLanes) {
        write(digits[j] + i, field.add_times(offset, read(x + i), scale));
      }
      for (size_t lower = 0; lower < j; ++lower) {
        const Factors carry = spread(radix.carry[j][lower]);
        for (size_t i = 0; i < size; i += kLanes) {
          write(digits[j] + i,
                field.add_times(read(digits[j] + i), read(digits[lower] + i), carry));
        }
      }
      const Lanes constant = spread(radix.constant), weight = spread(radix.weight[j]);
      const Lanes mask = spread(radix.mask);
      for (size_t i = 0; i < size; i += kLanes) {
        const Lanes before = j == 0 ? constant : read(result + i);
        write(result + i, (before + (read(digits[j] + i) * weight)) & mask);
      }
    }
  }
  wipe(digits);
}

inline bool cut_to_size(Modulus modulus, Row row) {
  const uint64_t mask = bits_of(modulus);
  Lanes below = ~Lanes{};
  for (size_t i = 0; i < row.size; i += kLanes) {
    const Lanes x = read(row.data + i) & mask;
    below &= x - modulus.prime;
    write(row.data + i, x);
  }
  return all_negative(below);
}

// It subtracts, since a compiler may turn a comparison into a branch.
inline void look_up(Span<const int64_t> thresholds, Row row) {
  for (size_t i = 0; i < row.size; i += 2 * kLanes) {
    const Lanes words[] = {read(row.data + i), read(row.data + i + kLanes)};
    Lanes magnitudes[2] = {};
    for (const uint64_t threshold : thresholds) {
      FALKOR_UNROLL
      for (size_t k = 0; k < 2; ++k) magnitudes[k] += (threshold - (words[k] >> 1)) >> 63;
    }
    FALKOR_UNROLL
    for (size_t k = 0; k < 2; ++k) {
      const Lanes flip = -(words[k] & 1);
      write(row.data + i + (k * kLanes), (magnitudes[k] ^ flip) - flip);
    }
  }
}

constexpr RowKernels kRows{transform,  transform_back, multiply,    accumulate,
                           add_scaled, weigh_digits,   cut_to_size, look_up};
