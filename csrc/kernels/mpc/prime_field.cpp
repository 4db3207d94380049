#include "kernels/mpc/prime_field.h"

#include <vector>

#include "kernels/parallel.h"

namespace falkor::field {
namespace {

using Wide = __uint128_t;

constexpr size_t kProductsInATask = 1 << 16;

uint64_t difference(Modulus modulus, uint64_t a, uint64_t b) {
  return a >= b ? a - b : a + modulus.prime - b;
}

// What a step of Montgomery's reduction takes off the words above `low`. As the prime is 1 mod
// 2^32, its inverse mod 2^64 is 2 minus itself.
uint64_t excess(uint64_t prime, uint64_t low) {
  return static_cast<uint64_t>((static_cast<Wide>(low * (2 - prime)) * prime) >> 64);
}

// The sum of products, over 2^128. It is reduced only once, at the end.
uint64_t dot(uint64_t prime, const uint64_t* weights, const uint64_t* values, size_t stride,
             size_t count) {
  Wide low = 0;
  Wide high = 0;
  const auto add = [&](Wide term) {
    low += static_cast<uint64_t>(term);
    high += term >> 64;
  };
  const auto product = [&](size_t i) { return static_cast<Wide>(weights[i]) * values[i * stride]; };
  size_t i = 0;
  for (; i + 4 <= count; i += 4) {  // four products of 126 bits cannot overflow
    add(product(i) + product(i + 1) + product(i + 2) + product(i + 3));
  }
  for (; i < count; ++i) add(product(i));
  high += (low >> 64) + (prime - excess(prime, static_cast<uint64_t>(low)));
  const uint64_t result =
      static_cast<uint64_t>(high >> 64) - excess(prime, static_cast<uint64_t>(high));
  return result + (prime & (0 - (result >> 63)));
}

}  // namespace

void lagrange(Modulus modulus, Span<const uint64_t> known, Span<const uint64_t> wanted,
              Matrix<uint64_t> weights) {
  std::vector<uint64_t> scales;
  scales.reserve(known.size);
  for (const uint64_t point : known) {
    uint64_t product = 1;
    for (const uint64_t other : known) {
      if (other != point) product = modulus.times(product, difference(modulus, point, other));
    }
    scales.push_back(modulus.inverse(product));
  }
  // A weight has the factors before its own and those after it, so it needs no division.
  for (size_t i = 0; i < wanted.size; ++i) {
    uint64_t* row = weights.row(i);
    const auto factor = [&](size_t j) {
      return difference(modulus, wanted.data[i], known.data[j]);
    };
    uint64_t before = 1;
    for (size_t j = 0; j < known.size; ++j) {
      row[j] = modulus.times(before, scales[j]);
      before = modulus.times(before, factor(j));
    }
    uint64_t after = 1;
    for (size_t j = known.size; j-- > 0;) {
      row[j] = modulus.times(row[j], after);
      after = modulus.times(after, factor(j));
    }
  }
}

void combine(Cpu cpu, Modulus modulus, Matrix<const uint64_t> weights,
             Matrix<const uint64_t> values, Matrix<uint64_t> out) {
  const uint64_t scale = modulus.power(2, 128);
  std::vector<uint64_t> scaled(weights.rows * weights.columns);
  for (size_t i = 0; i < scaled.size(); ++i) scaled[i] = modulus.times(weights.data[i], scale);
  const Matrix<const uint64_t> factors{scaled.data(), weights.rows, weights.columns};
  // Whole cache lines of columns, whose values then serve every row of weights.
  const size_t tile = 8 * (1 + (kProductsInATask / 8 / (1 + scaled.size())));
  kernels::for_each_tile(cpu, out.columns, tile, [&](size_t begin, size_t end) {
    for (size_t row = 0; row < out.rows; ++row) {
      for (size_t column = begin; column < end; ++column) {
        out.row(row)[column] =
            dot(modulus.prime, factors.row(row), values.data + column, values.columns, values.rows);
      }
    }
  });
}

}  // namespace falkor::field
