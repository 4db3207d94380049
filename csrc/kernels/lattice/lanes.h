// Arithmetic modulo a prime p in four lanes, with no branch.
//
// A back end includes this inside an unnamed namespace, once it has defined:
//
//   Lanes                        four uint64_t
//   multiply_halves(a, b)        the products of the low 32 bits
//   unless_negative(x, other)    x, or `other` where the top bit of x is set
//   swap_pairs(a, b)             to (a0 a1 b0 b1) and (a2 a3 b2 b3)
//   swap_singles(a, b)           to (a0 b0 a2 b2) and (a1 b1 a3 b3)
#pragma once

constexpr size_t kLanes = 4;

FALKOR_INLINE Lanes spread(uint64_t word) { return Lanes{word, word, word, word}; }

FALKOR_INLINE Lanes read(const uint64_t* words) {
  Lanes lanes;
  memcpy(&lanes, words, sizeof lanes);
  return lanes;
}

FALKOR_INLINE void write(uint64_t* words, Lanes lanes) { memcpy(words, &lanes, sizeof lanes); }

FALKOR_INLINE bool all_negative(Lanes x) { return (x[0] & x[1] & x[2] & x[3]) >> 63 != 0; }

FALKOR_INLINE Lanes add_if_negative(Lanes x, Lanes p) { return unless_negative(x, x + p); }

FALKOR_INLINE Lanes subtract_if_past(Lanes x, Lanes p) { return unless_negative(x - p, x); }

struct Factors {
  Lanes for_low;
  Lanes for_high;
};

FALKOR_INLINE Factors spread(Factor w) { return {spread(w.for_low), spread(w.for_high)}; }

struct Field {
  Lanes p;
  Lanes twice_p;
  Lanes top_of_p;

  FALKOR_INLINE explicit Field(Modulus modulus)
      : p(spread(modulus.prime)), twice_p(p + p), top_of_p(p >> 32) {}

  // From below 2p to below p.
  [[nodiscard]] FALKOR_INLINE Lanes reduce(Lanes x) const { return subtract_if_past(x, p); }

  // x / 2^32, as a signed number: taking off (x mod 2^32) p clears the low half.
  [[nodiscard]] FALKOR_INLINE Lanes shift_down(Lanes x) const {
    return (x >> 32) - multiply_halves(x, top_of_p);
  }

  // Below 2p, for any word x.
  [[nodiscard]] FALKOR_INLINE Lanes times(Lanes x, Factors w) const {
    const Lanes high = x >> 32;
    const Lanes first = multiply_halves(x, w.for_low);
    const Lanes second = multiply_halves(high, w.for_high) + (first & 0xffffffff);
    const Lanes upper =
        multiply_halves(x, w.for_low >> 32) + multiply_halves(high, w.for_high >> 32);
    return add_if_negative(upper + (first >> 32) + shift_down(second), p);
  }

  // x y / 2^64, all below p.
  [[nodiscard]] FALKOR_INLINE Lanes product(Lanes x, Lanes y) const {
    const Lanes middle = multiply_halves(x, y >> 32) + multiply_halves(x >> 32, y);
    const Lanes lower = middle + p + shift_down(multiply_halves(x, y));
    return add_if_negative(multiply_halves(x >> 32, y >> 32) + shift_down(lower), p);
  }

  // sum + x w, both below p.
  [[nodiscard]] FALKOR_INLINE Lanes add_times(Lanes sum, Lanes x, Factors w) const {
    return reduce(sum + reduce(times(x, w)));
  }
};
