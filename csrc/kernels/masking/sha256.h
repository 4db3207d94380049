// SHA-256's compression function. A Word is a uint32_t, or a vector with one message in each lane.
#pragma once

#include "aes/platform.h"

namespace falkor::kernels::sha256 {

constexpr size_t kBlockBytes = 64;
constexpr size_t kDigestBytes = 32;

template <class Word>
struct State {
  Word word[8];
};

template <class Word>
struct Block {
  Word word[16];
};

template <class Word>
FALKOR_SHARED Word rotate(const Word& x, int bits) {
  return (x >> bits) | (x << (32 - bits));
}

template <class Word>
FALKOR_SHARED State<Word> initial_state() {
  const Word zero{};
  return {{zero + 0x6a09e667U, zero + 0xbb67ae85U, zero + 0x3c6ef372U, zero + 0xa54ff53aU,
           zero + 0x510e527fU, zero + 0x9b05688cU, zero + 0x1f83d9abU, zero + 0x5be0cd19U}};
}

template <class Word>
FALKOR_SHARED State<Word> compress(const State<Word>& start, Block<Word> block) {
  constexpr uint32_t kConstants[] = {
      0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4,
      0xab1c5ed5, 0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe,
      0x9bdc06a7, 0xc19bf174, 0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f,
      0x4a7484aa, 0x5cb0a9dc, 0x76f988da, 0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7,
      0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967, 0x27b70a85, 0x2e1b2138, 0x4d2c6dfc,
      0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85, 0xa2bfe8a1, 0xa81a664b,
      0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070, 0x19a4c116,
      0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
      0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7,
      0xc67178f2};
  Word* w = block.word;
  State<Word> state = start;
  FALKOR_UNROLL
  for (int i = 0; i < 64; ++i) {
    if (i >= 16) {
      const Word x = w[(i + 1) % 16], y = w[(i + 14) % 16];
      w[i % 16] += (rotate(x, 7) ^ rotate(x, 18) ^ (x >> 3)) + w[(i + 9) % 16] +
                   (rotate(y, 17) ^ rotate(y, 19) ^ (y >> 10));
    }
    auto [a, b, c, d, e, f, g, h] = state.word;
    const Word t1 = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + (g ^ (e & (f ^ g))) +
                    kConstants[i] + w[i % 16];
    const Word t2 = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + (b ^ ((a ^ b) & (b ^ c)));
    state = {{t1 + t2, a, b, c, d + t1, e, f, g}};
  }
  FALKOR_UNROLL
  for (int i = 0; i < 8; ++i) state.word[i] += start.word[i];
  return state;
}

}  // namespace falkor::kernels::sha256
