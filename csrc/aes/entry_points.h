// The functions of a Backend, for any instruction set. See isa.h.
#pragma once

#include "aes/backend.h"
#include "aes/key_schedule.h"
#include "aes/keystream.h"

namespace falkor::aes {

template <class Isa>
struct AddToInput {
  FALKOR_ISA auto operator()(Buffers at, typename Isa::Vector stream) const {
    return load<typename Isa::Vector>(at.in) + stream;
  }
};

template <class Isa>
struct AddToConstant {
  uint64_t constant;

  FALKOR_ISA auto operator()(Buffers /*at*/, typename Isa::Vector stream) const {
    return stream + constant;
  }
};

template <class Isa>
FALKOR_ISA void sum_streams(Streams streams, uint64_t first_block, uint64_t* words, size_t n,
                            Write write) {
  // -x is ~x + 1, and inverting the last round key inverts a stream for free.
  const bool negate = write == Write::kNegatedSum;
  const Block inversion = negate ? ~Block{} : Block{};
  const Buffers buffers{reinterpret_cast<uint8_t*>(words), reinterpret_cast<uint8_t*>(words)};

  constexpr size_t kGroup = KeySchedules<Isa>::kCapacity;
  KeySchedules<Isa> schedules;
  Keystream<Isa> keystream;
  for (size_t i = 0; i < streams.count; ++i) {
    const Streams rest = streams.slice(i, streams.count);
    if (i % kGroup == 0) schedules.expand(rest.keys, std::min(kGroup, rest.count));
    FALKOR_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      keystream.set_round_key(round, schedules.round_key(i % kGroup, round));
    }
    keystream.set_round_key(kRounds, schedules.round_key(i % kGroup, kRounds) ^ inversion);

    const Counter counter = Counter::from_iv(rest.ivs) + first_block;
    if (i == 0 && write != Write::kAddToOutput) {
      keystream.run(counter, buffers, n * 8, AddToConstant<Isa>{negate ? streams.count : 0});
    } else {
      keystream.run(counter, buffers, n * 8, AddToInput<Isa>{});
    }
  }
  wipe(schedules);
  keystream.forget_key();
}

template <class Isa>
struct XorWithInput {
  FALKOR_ISA auto operator()(Buffers at, typename Isa::Vector stream) const {
    // These buffers come from memory, and the rounds fill the window that would look ahead.
    constexpr size_t kAhead = 1024;
    __builtin_prefetch(at.in + kAhead);
    __builtin_prefetch(at.out + kAhead, 1);
    return load<typename Isa::Vector>(at.in) ^ stream;
  }
};

template <class Isa, int kKeyRounds = kRounds>
FALKOR_ISA void xor_stream(const RoundKeys& keys, Counter counter, Buffers buffers, size_t bytes) {
  if constexpr (kKeyRounds > kFewestRounds) {
    if (keys.rounds < kKeyRounds)
      return xor_stream<Isa, kKeyRounds - 2>(keys, counter, buffers, bytes);
  }
  Keystream<Isa, kKeyRounds> keystream;
  for (int round = 0; round <= kKeyRounds; ++round) {
    keystream.set_round_key(round, load<Block>(keys.columns[round]));
  }
  keystream.run(counter, buffers, bytes, XorWithInput<Isa>{});
  keystream.forget_key();
}

template <class Isa>
constexpr Backend make_backend(const char* name, bool (*runs_here)(), size_t vector_bits) noexcept {
  return {name, runs_here, vector_bits, sum_streams<Isa>, xor_stream<Isa>};
}

}  // namespace falkor::aes
