// The AES-CTR loop of every CPU back end. See isa.h.
#pragma once

#include <algorithm>

#include "aes/backend.h"
#include "aes/key_schedule.h"

namespace falkor::aes {

// Mixes a keystream into a buffer straight from the registers that hold it.
template <class Isa>
class Keystream {
  using Vector = typename Isa::Vector;

 public:
  FALKOR_ISA void set_round_key(int round, Block key) {
    keys_[round] = Isa::round_key(Isa::broadcast(key));
  }

  FALKOR_ISA void add_to(Counter counter, uint8_t* out, size_t bytes) {
    // The loops below ignore carries past bit 40, so split there.
    while (bytes > 0) {
      const uint64_t blocks = counter.blocks_until_cache_is_stale();
      const size_t run = std::min<uint64_t>(bytes, blocks * kBlockBytes);
      if (run < kShortestCachedRun) {
        run_plain(counter, out, run);
      } else {
        run_cached(counter, out, run);
      }
      counter = counter + blocks;
      out += run;
      bytes -= run;
    }
  }

 private:
  static constexpr size_t kInFlight = Isa::kInFlight;
  static constexpr size_t kBatchBlocks = kInFlight * kLanes<Isa>;
  static constexpr size_t kBatchBytes = kBatchBlocks * kBlockBytes;
  static constexpr size_t kWindowVectors = kWindowBlocks / kLanes<Isa>;
  // Filling the cache costs what it saves on one window, and aligning to it up to a batch more.
  static constexpr size_t kShortestCachedRun = 2 * kWindowBlocks * kBlockBytes;

  // Counters are kept as little-endian numbers, where the next is one addition away.
  FALKOR_ISA static Vector number(Counter counter) {
    return Isa::broadcast(Block{counter.low, counter.high});
  }

  FALKOR_ISA static Vector consecutive_numbers(Counter counter) {
    static constexpr uint64_t kLaneIndex[] = {0, 0, 1, 0, 2, 0, 3, 0, 4, 0, 5, 0, 6, 0, 7, 0};
    return number(counter) + load<Vector>(kLaneIndex);
  }

  FALKOR_ISA Vector after_round_2(Vector numbers) const {
    const Vector reverse = Isa::broadcast(Block{0x08090a0b0c0d0e0f, 0x0001020304050607});
    const Vector state = Isa::first(Isa::shuffle(numbers, reverse), keys_[0]);
    return Isa::round(Isa::round(state, keys_[0], keys_[1]), keys_[1], keys_[2]);
  }

  FALKOR_ISA FALKOR_INLINE void finish(Vector (&batch)[kInFlight]) const {
    FALKOR_UNROLL
    for (int round = 3; round < kRounds; ++round) {
      FALKOR_UNROLL
      for (Vector& state : batch) state = Isa::round(state, keys_[round - 1], keys_[round]);
    }
    FALKOR_UNROLL
    for (Vector& state : batch) state = Isa::last(state, keys_[kRounds - 1], keys_[kRounds]);
  }

  FALKOR_ISA FALKOR_INLINE static void emit(const Vector (&batch)[kInFlight], uint8_t* out) {
    FALKOR_UNROLL
    for (const Vector& stream : batch) {
      store(out, load<Vector>(out) + stream);
      out += sizeof(Vector);
    }
  }

  FALKOR_ISA void run_batches(Counter counter, uint8_t* out, size_t batches) const {
    Vector numbers = consecutive_numbers(counter);
    for (size_t i = 0; i < batches; ++i) {
      Vector batch[kInFlight];
      FALKOR_UNROLL
      for (Vector& state : batch) {
        state = after_round_2(numbers);
        numbers += number({0, kLanes<Isa>});
      }
      finish(batch);
      emit(batch, out + (i * kBatchBytes));
    }
  }

  FALKOR_ISA void run_plain(Counter counter, uint8_t* out, size_t bytes) {
    const size_t batches = bytes / kBatchBytes;
    run_batches(counter, out, batches);
    if (const size_t rest = bytes % kBatchBytes; rest != 0) {
      out += bytes - rest;
      std::memcpy(last_batch_, out, rest);
      run_batches(counter + (batches * kBatchBlocks), last_batch_, 1);
      std::memcpy(out, last_batch_, rest);
    }
  }

  FALKOR_ISA void run_cached(Counter counter, uint8_t* out, size_t bytes) {
    // Batches that start on a multiple of their size never straddle two windows.
    const size_t head_blocks = -counter.low % kBatchBlocks;
    run_plain(counter, out, head_blocks * kBlockBytes);
    counter = counter + head_blocks;
    out += head_blocks * kBlockBytes;
    bytes -= head_blocks * kBlockBytes;

    Counter window{counter.high, counter.low - (counter.low % kWindowBlocks)};
    fill_cache(window);
    const Vector* last_bytes = cache_ + (counter.low % kWindowBlocks / kLanes<Isa>);
    Vector base = after_round_2(number(window));

    size_t done = 0;
    for (; done + kBatchBytes <= bytes; done += kBatchBytes) {
      Vector batch[kInFlight];
      FALKOR_UNROLL
      for (Vector& state : batch) state = base ^ *last_bytes++;
      if (last_bytes == cache_ + kWindowVectors) {
        last_bytes = cache_;
        window.low += kWindowBlocks;
        base = after_round_2(number(window));
      }
      finish(batch);
      emit(batch, out + done);
    }
    run_plain(counter + (done / kBlockBytes), out + done, bytes - done);
  }

  FALKOR_ISA void fill_cache(Counter window) {
    const Vector base = after_round_2(number(window));
    Vector numbers = consecutive_numbers(window);
    for (Vector& entry : cache_) {
      entry = after_round_2(numbers) ^ base;
      numbers += number({0, kLanes<Isa>});
    }
  }

  Vector keys_[kRounds + 1];
  Vector cache_[kWindowVectors];  // what each value of the last counter byte adds after round 2
  alignas(Vector) uint8_t last_batch_[kBatchBytes] = {};
};

template <class Isa>
FALKOR_ISA void add_streams(Streams streams, uint64_t first_block, uint64_t* words, size_t n) {
  constexpr size_t kGroup = KeySchedules<Isa>::kCapacity;
  KeySchedules<Isa> schedules;
  Keystream<Isa> keystream;
  for (size_t begin = 0; begin < streams.count; begin += kGroup) {
    const Streams group = streams.slice(begin, std::min(begin + kGroup, streams.count));
    schedules.expand(group.keys, group.count);
    for (size_t i = 0; i < group.count; ++i) {
      FALKOR_UNROLL
      for (int round = 0; round <= kRounds; ++round) {
        keystream.set_round_key(round, schedules.round_key(i, round));
      }
      keystream.add_to(Counter::from_iv(group.ivs + (i * kBlockBytes)) + first_block,
                       reinterpret_cast<uint8_t*>(words), n * sizeof *words);
    }
  }
  wipe(schedules);
  wipe(keystream);
}

template <class Isa>
constexpr Backend make_backend(const char* name, bool (*runs_here)(), size_t vector_bits) {
  return {name, runs_here, vector_bits, add_streams<Isa>};
}

}  // namespace falkor::aes
