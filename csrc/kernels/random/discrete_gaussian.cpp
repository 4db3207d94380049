// Canonne, Kamath and Steinke, "The Discrete Gaussian for Differential Privacy", Algorithms 1 to 3.
// Every probability is a ratio of integers, so nothing is rounded.
#include "kernels/random/discrete_gaussian.h"

#include "kernels/parallel.h"

namespace falkor::kernels {
namespace {

constexpr size_t kValuesPerStream = 4096;

class Coins {
 public:
  Coins(const aes::Backend& backend, const aes::RoundKeys& keys, uint64_t stream)
      : backend_(backend), keys_(keys), counter_{stream, 0} {}

  ~Coins() { wipe(words_); }

  // Lemire's method, which rejects the few words that would bias it.
  FALKOR_INLINE uint64_t below(uint64_t range) {
    for (;;) {
      const __uint128_t product = __uint128_t{next()} * range;
      const auto fraction = static_cast<uint64_t>(product);
      if (__builtin_expect(fraction >= range, 1) || fraction >= -range % range) {
        return static_cast<uint64_t>(product >> 64);
      }
    }
  }

  // True with probability exp(-x), given a coin that is true with probability x.
  template <class Coin>
  FALKOR_INLINE bool exp_minus(const Coin& coin) {
    if (!coin()) return true;
    for (uint64_t k = 2;; ++k) {
      const bool kth = below(k) == 0, heads = coin();  // both, so that there is one branch
      if (!(kth && heads)) return k % 2 == 1;
    }
  }

  FALKOR_INLINE bool exp_minus(uint64_t numerator, uint64_t denominator) {
    return exp_minus([&] { return below(denominator) < numerator; });
  }

  // exp_minus(1, 1), whose run of successes passes k with probability 1 / k!. One draw settles the
  // first 12 steps.
  FALKOR_INLINE bool exp_minus_one() {
    constexpr uint64_t kSteps = 12, kFactorial = 479001600;
    constexpr uint64_t kDerangements = 176214841;  // 12! times the series of 1/e up to 1/12!
    const uint64_t draw = below(kFactorial);
    if (__builtin_expect(draw != 0, 1)) return draw < kDerangements;
    uint64_t k = kSteps + 1;
    while (below(k) == 0) ++k;
    return k % 2 == 1;
  }

 private:
  static constexpr size_t kWords = 1024;

  FALKOR_INLINE uint64_t next() {
    if (__builtin_expect(used_ == kWords, 0)) refill();
    return words_[used_++];
  }

  __attribute__((noinline)) void refill() {
    auto* bytes = reinterpret_cast<uint8_t*>(words_);
    std::memset(bytes, 0, sizeof words_);
    backend_.xor_stream(keys_, counter_, {bytes, bytes}, sizeof words_);
    counter_ = counter_ + (sizeof words_ / aes::kBlockBytes);
    used_ = 0;
  }

  const aes::Backend& backend_;
  const aes::RoundKeys& keys_;
  aes::Counter counter_;
  size_t used_ = kWords;
  alignas(64) uint64_t words_[kWords];
};

// True with probability exp(-(whole + part / sigma)^2 / 2), one factor of the square at a time.
FALKOR_INLINE bool accepts(Coins& coins, uint64_t whole, uint64_t part, uint64_t sigma) {
  for (uint64_t i = 0; i < whole * whole; ++i) {
    if (!coins.exp_minus(1, 2)) return false;
  }
  for (uint64_t i = 0; i < whole; ++i) {
    if (!coins.exp_minus(part, sigma)) return false;
  }
  return coins.exp_minus([&] {
    const bool first = coins.below(sigma) < part, second = coins.below(2 * sigma) < part;
    return first && second;
  });
}

// Proposes a discrete Laplace of scale sigma, and accepts by its distance from sigma.
FALKOR_INLINE uint64_t sample(Coins& coins, uint64_t sigma) {
  for (;;) {
    const uint64_t draw = coins.below(2 * sigma), part = draw / 2, negative = draw % 2;
    if (!coins.exp_minus(part, sigma)) continue;
    uint64_t whole = 0;
    while (coins.exp_minus_one()) ++whole;
    if ((whole | part) == 0 && negative != 0) continue;  // or zero would count twice
    const bool near = whole == 0;
    if (accepts(coins, near ? 0 : whole - 1, near ? sigma - part : part, sigma)) {
      return (((whole * sigma) + part) ^ -negative) + negative;
    }
  }
}

}  // namespace

void discrete_gaussian(Cpu cpu, const DiscreteGaussian& job) {
  const aes::Backend& backend = aes::backend();
  const size_t skipped = job.position % kValuesPerStream;  // a stream is read from its start
  for_each_tile(cpu, skipped + job.out.size, kValuesPerStream, [&](size_t begin, size_t end) {
    Coins coins(backend, job.keys, (job.position + begin) / kValuesPerStream);
    for (size_t i = begin; i < end; ++i) {
      const uint64_t value = sample(coins, job.sigma);
      if (i >= skipped) job.out.data[i - skipped] = value;
    }
  });
}

}  // namespace falkor::kernels
