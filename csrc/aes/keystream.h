// The AES-CTR loop of every CPU back end. See isa.h.
#pragma once

#include <algorithm>

#include "aes/backend.h"
#include "aes/isa.h"

namespace falkor::aes {

// Writes out = mix(buffers, keystream), straight from the registers that hold the keystream.
template <class Isa, int kKeyRounds = kRounds>
class Keystream {
  using Vector = typename Isa::Vector;

 public:
  FALKOR_ISA void set_round_key(int round, Block key) {
    keys_[round] = Isa::round_key(Isa::broadcast(key));
  }

  template <class Mix>
  FALKOR_ISA void run(Counter counter, Buffers buffers, size_t bytes, Mix mix) {
    // The loops below ignore carries past bit 40, so split there.
    while (bytes > 0) {
      const uint64_t blocks = counter.blocks_until_cache_is_stale();
      const size_t piece = std::min<uint64_t>(bytes, blocks * kBlockBytes);
      if (piece < kShortestCachedRun) {
        run_plain(counter, buffers, piece, mix);
      } else {
        run_cached(counter, buffers, piece, mix);
      }
      counter = counter + blocks;
      buffers = buffers + piece;
      bytes -= piece;
    }
  }

  void forget_key() {
    wipe(keys_);
    if (cache_was_filled_) wipe(cache_);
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

  [[nodiscard]] FALKOR_ISA static Vector after_round_2(const Vector* keys, Vector numbers) {
    const Vector reverse = Isa::broadcast(Block{0x08090a0b0c0d0e0f, 0x0001020304050607});
    const Vector state = Isa::first(Isa::shuffle(numbers, reverse), keys[0]);
    return Isa::round(Isa::round(state, keys[0], keys[1]), keys[1], keys[2]);
  }

  template <class Mix>
  FALKOR_ISA FALKOR_INLINE void finish(Vector (&batch)[kInFlight], Buffers buffers, Mix mix) const {
    FALKOR_UNROLL
    for (int round = 3; round < kKeyRounds; ++round) {
      FALKOR_UNROLL
      for (Vector& state : batch) state = Isa::round(state, keys_[round - 1], keys_[round]);
    }
    FALKOR_UNROLL
    for (const Vector& state : batch) {
      store(buffers.out, mix(buffers, Isa::last(state, keys_[kKeyRounds - 1], keys_[kKeyRounds])));
      buffers = buffers + sizeof(Vector);
    }
  }

  template <class Mix>
  FALKOR_ISA void run_batches(Counter counter, Buffers buffers, size_t batches, Mix mix) const {
    Vector numbers = consecutive_numbers(counter);
    for (size_t i = 0; i < batches; ++i) {
      Vector batch[kInFlight];
      FALKOR_UNROLL
      for (Vector& state : batch) {
        state = after_round_2(keys_, numbers);
        numbers += number({0, kLanes<Isa>});
      }
      finish(batch, buffers + (i * kBatchBytes), mix);
    }
  }

  // A branch inside a batch would let the compiler run its blocks one after another, so the last
  // bytes go through a buffer.
  template <class Mix>
  FALKOR_ISA void run_plain(Counter counter, Buffers buffers, size_t bytes, Mix mix) {
    const size_t batches = bytes / kBatchBytes;
    run_batches(counter, buffers, batches, mix);
    if (const size_t rest = bytes % kBatchBytes; rest != 0) {
      buffers = buffers + (bytes - rest);
      std::memcpy(last_batch_, buffers.in, rest);
      run_batches(counter + (batches * kBatchBlocks), {last_batch_, last_batch_}, 1, mix);
      std::memcpy(buffers.out, last_batch_, rest);
    }
  }

  template <class Mix>
  FALKOR_ISA void run_cached(Counter counter, Buffers buffers, size_t bytes, Mix mix) {
    // Batches that start on a multiple of their size never straddle two windows.
    const size_t head_blocks = -counter.low % kBatchBlocks;
    size_t done = head_blocks * kBlockBytes;
    run_plain(counter, buffers, done, mix);

    const uint64_t first = counter.low + head_blocks;
    Counter window{counter.high, first - (first % kWindowBlocks)};
    fill_cache(window);
    const Vector* last_bytes = cache_ + (first % kWindowBlocks / kLanes<Isa>);
    Vector base = after_round_2(keys_, number(window));

    for (; done + kBatchBytes <= bytes; done += kBatchBytes) {
      Vector batch[kInFlight];
      FALKOR_UNROLL
      for (Vector& state : batch) state = base ^ *last_bytes++;
      if (last_bytes == cache_ + kWindowVectors) {
        last_bytes = cache_;
        window.low += kWindowBlocks;
        base = after_round_2(keys_, number(window));
      }
      finish(batch, buffers + done, mix);
    }
    run_plain(counter + (done / kBlockBytes), buffers + done, bytes - done, mix);
  }

  FALKOR_ISA void fill_cache(Counter window) {
    cache_was_filled_ = true;
    const Vector base = after_round_2(keys_, number(window));
    Vector numbers = consecutive_numbers(window);
    for (Vector& entry : cache_) {
      entry = after_round_2(keys_, numbers) ^ base;
      numbers += number({0, kLanes<Isa>});
    }
  }

  Vector keys_[kKeyRounds + 1];
  Vector cache_[kWindowVectors];  // what each value of the last counter byte adds after round 2
  alignas(Vector) uint8_t last_batch_[kBatchBytes] = {};
  bool cache_was_filled_ = false;
};

}  // namespace falkor::aes
