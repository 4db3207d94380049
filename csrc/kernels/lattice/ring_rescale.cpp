// Exact rounding from Q to a smaller modulus t, through Garner's mixed-radix digits.
//
// With h = (Q - 1) / 2 for nearest and 0 for down, the result is floor((t x + h) / Q).
//   t a prime of Q: that is the top digit of x + floor(h / t).
//   t = 2^bits:     with r = (t x + h) mod Q it is (t x + h - r) / Q, which is (h - r) / Q mod t.
#include "kernels/lattice/polynomials.h"
#include "kernels/parallel.h"

namespace falkor::lattice {
namespace {

// Modulo 2^64, for a number that is 1 mod 2^32.
uint64_t inverse_word(uint64_t a) { return 2 - a; }

// Digit j counts units of the product of the primes before it.
void plan_digit(Radix& radix, size_t j, uint64_t scale, uint64_t offset) {
  const Modulus modulus = radix.moduli[j];
  uint64_t units[kMostPrimes + 1] = {1};
  for (size_t i = 0; i < j; ++i) units[i + 1] = modulus.times(units[i], radix.moduli[i].prime);
  const uint64_t per_unit = modulus.inverse(units[j]);
  radix.scale[j] = modulus.factor(modulus.times(scale, per_unit));
  radix.offset[j] = modulus.times(offset, per_unit);
  for (size_t i = 0; i < j; ++i) {
    radix.carry[j][i] = modulus.factor(modulus.times(modulus.prime - units[i], per_unit));
  }
}

void plan_for_last_prime(Radix& radix, bool nearest) {
  for (size_t j = 0; j < radix.primes; ++j) {
    const Modulus modulus = radix.moduli[j];
    uint64_t step = 1;  // Q / t, which is odd
    for (size_t i = 0; i + 1 < radix.primes; ++i) step = modulus.times(step, radix.moduli[i].prime);
    const uint64_t half = modulus.times(step + modulus.prime - 1, (modulus.prime + 1) / 2);
    plan_digit(radix, j, 1, nearest ? half : 0);
  }
  radix.weight[radix.primes - 1] = 1;
  radix.mask = ~uint64_t{0};
}

void plan_for_power_of_two(Radix& radix, int bits, bool nearest) {
  uint64_t rest = 1;  // Q over the unit of digit j
  for (size_t j = radix.primes; j-- > 0;) {
    const Modulus modulus = radix.moduli[j];
    const uint64_t half = nearest ? modulus.prime / 2 : 0;  // both h mod p and digit j of h
    plan_digit(radix, j, modulus.power(2, bits), half);
    rest *= modulus.prime;
    radix.weight[j] = -inverse_word(rest);
    radix.constant += half * inverse_word(rest);
  }
  radix.mask = ~uint64_t{0} >> (64 - bits);
}

}  // namespace

void rescale(Cpu cpu, const Ring& ring, Input batch, int bits, bool nearest, uint64_t* out) {
  Radix radix{};
  radix.primes = ring.moduli.size();
  std::copy(ring.moduli.begin(), ring.moduli.end(), radix.moduli);
  if (bits == 0) {
    plan_for_last_prime(radix, nearest);
  } else {
    plan_for_power_of_two(radix, bits, nearest);
  }
  const RowKernels& rows = row_kernels();
  const Cpu useful = kernels::at_most(cpu, batch.polynomials * ring.words() / kernels::kTileWords);
  kernels::parallel_for(useful, batch.polynomials, [&](size_t i) {
    rows.weigh_digits(radix, batch.data + (i * ring.words()),
                      {out + (i * ring.degree), ring.degree});
  });
}

}  // namespace falkor::lattice
