// The body of derive_keys, for one row on a GPU thread or several in a CPU's vector lanes.
#pragma once

#include "aes/counter.h"
#include "kernels/masking/derive_keys.h"
#include "kernels/masking/sha256.h"

namespace falkor::kernels::pbkdf2 {

FALKOR_SHARED uint32_t swap_bytes(uint32_t x) {
  return (x >> 24) | ((x >> 8) & 0xff00) | ((x & 0xff00) << 8) | (x << 24);
}

// The rows from `first` on, one in each lane of a Word. Lanes past the last row repeat it.
template <class Word>
class Rows {
  using Block = sha256::Block<Word>;
  using State = sha256::State<Word>;

 public:
  static constexpr size_t kLanes = sizeof(Word) / 4;

  FALKOR_SHARED Rows(const DeriveKeys& job, size_t first) : job_(job), first_(first) {}

  FALKOR_SHARED void derive() const {
    const Block secret = read(job_.secrets, kSecretBytes);
    const State inner = keyed(secret, 0x36363636), outer = keyed(secret, 0x5c5c5c5c);
    const Block salt = read(job_.salts, job_.salt_bytes);
    for (uint32_t index = 1; index <= 2; ++index) {
      const State output = hash_digest(outer, sha256::compress(inner, with_index(salt, index)));
      if (index == 1) {
        write(output, job_.keys, aes::kKeyBytes);
      } else {
        write(output, job_.ivs, aes::kBlockBytes);
      }
    }
  }

 private:
  [[nodiscard]] FALKOR_SHARED size_t row(size_t lane) const {
    return first_ + lane < job_.count ? first_ + lane : job_.count - 1;
  }

  FALKOR_SHARED Block read(const uint8_t* rows, size_t row_bytes) const {
    uint32_t words[16][kLanes];
    for (size_t lane = 0; lane < kLanes; ++lane) {
      uint32_t padded[16] = {};
      if (row_bytes > 0) memcpy(padded, rows + (row(lane) * row_bytes), row_bytes);
      for (size_t i = 0; i < 16; ++i) words[i][lane] = swap_bytes(padded[i]);
    }
    return bit_cast<Block>(words);
  }

  FALKOR_SHARED void write(const State& state, uint8_t* rows, size_t row_bytes) const {
    uint32_t words[8][kLanes];
    store(words, state);
    for (size_t lane = 0; lane < kLanes; ++lane) {
      uint8_t* out = rows + (row(lane) * row_bytes);
      for (size_t i = 0; i < row_bytes / 4; ++i) store(out + (4 * i), swap_bytes(words[i][lane]));
    }
  }

  FALKOR_SHARED static State keyed(Block secret, uint32_t pad) {
    for (Word& word : secret.word) word ^= pad;
    return sha256::compress(sha256::initial_state<Word>(), secret);
  }

  // salt || index as 4 big-endian bytes || SHA-256's padding
  FALKOR_SHARED Block with_index(Block salt, uint32_t index) const {
    const auto at = static_cast<uint32_t>(job_.salt_bytes);
    salt.word[(at + 3) / 4] |= index << (24 - (8 * ((at + 3) % 4)));
    salt.word[(at + 4) / 4] |= 0x80U << (24 - (8 * (at % 4)));
    salt.word[15] |= 8 * (uint32_t{sha256::kBlockBytes} + at + 4);
    return salt;
  }

  FALKOR_SHARED static State hash_digest(const State& outer, const State& digest) {
    Block block{};
    for (size_t i = 0; i < 8; ++i) block.word[i] = digest.word[i];
    block.word[8] |= 0x80000000U;
    block.word[15] |= uint32_t{8 * (sha256::kBlockBytes + sha256::kDigestBytes)};
    return sha256::compress(outer, block);
  }

  DeriveKeys job_;
  size_t first_;
};

}  // namespace falkor::kernels::pbkdf2
