#include "kernels/masking/open_mean.h"

#include "kernels/masking/fixed_point.h"
#include "kernels/parallel.h"

namespace falkor::kernels {
namespace {

constexpr size_t kSumWords = 2048;  // small enough for L1

void add_parts(const OpenMean& job, size_t begin, Span<uint64_t> sum) {
  std::fill(sum.begin(), sum.end(), 0);
  for (const uint64_t* part : job.parts) {
    for (size_t i = 0; i < sum.size; ++i) sum.data[i] += part[begin + i];
  }
}

// What turns sums into means.
struct Scale {
  double divisor;
  double unit_error;  // of a mean, if each client is off by one
};

// The start minus a mean change that is off by up to `error`. Rounding must not carry it across 0,
// or a variance could turn negative. Where it is not at random, it must not fill a zero either.
double after_change(double start, double change, double error, bool rounded_at_random) {
  const double mean = start - change;
  const bool near_zero = std::fabs(mean) <= error + (std::fabs(start) * 0x1p-50);
  const bool has_landed = !rounded_at_random && std::fabs(start) > 2 * error;
  return near_zero && (has_landed || mean * start < 0) ? 0 : mean;
}

// Where the means of a segment go, from its number `first` on.
template <class Float>
class Means {
 public:
  Means(const Segment& segment, size_t first, Scale scale)
      : means_(static_cast<Float*>(segment.data) + first),
        start_(segment.start != nullptr ? static_cast<const Float*>(segment.start) + first
                                        : nullptr),
        divisor_(scale.divisor),
        error_(segment.paired ? scale.unit_error : scale.unit_error / 2),
        paired_(segment.paired) {}

  void set(size_t i, double sum) const {
    const double mean = sum / divisor_;
    means_[i] = static_cast<Float>(
        start_ != nullptr ? after_change(start_[i], mean, error_, paired_) : mean);
  }

 private:
  Float* means_;
  const Float* start_;
  double divisor_;
  double error_;
  bool paired_;
};

template <class Float>
void decode_pairs(const uint64_t* sums, Means<Float> means, size_t count) {
  const size_t pairs = count / 2;
  for (size_t i = 0; i < pairs; ++i) {
    means.set(2 * i, low_lane(sums[i]));
    means.set((2 * i) + 1, high_lane(sums[i]));
  }
  if (count % 2 != 0) means.set(2 * pairs, low_lane(sums[pairs]));
}

template <class Float>
void decode_floats(Span<const uint64_t> sums, Scale scale, const Segment& mean, size_t first) {
  if (mean.paired) {
    const size_t count = std::min(2 * sums.size, mean.size - (2 * first));
    decode_pairs<Float>(sums.data, {mean, 2 * first, scale}, count);
    return;
  }
  const Means<Float> means(mean, first, scale);
  for (size_t i = 0; i < sums.size; ++i) means.set(i, word_to_double(sums.data[i]));
}

void decode(Span<const uint64_t> sums, int64_t weight, Scale scale, const Segment& mean,
            size_t first) {
  if (mean.format == Format::kFloat64) {
    decode_floats<double>(sums, scale, mean, first);
  } else if (mean.format == Format::kFloat32) {
    decode_floats<float>(sums, scale, mean, first);
  } else {
    int64_t* out = static_cast<int64_t*>(mean.data) + first;
    for (const uint64_t sum : sums) *out++ = divide_rounded(static_cast<int64_t>(sum), weight);
  }
}

}  // namespace

Checksums open_mean(Cpu cpu, const OpenMean& job) {
  const aes::Backend& backend = aes::backend();
  const size_t n = payload_words(job.means);
  const double divisor = std::ldexp(static_cast<double>(job.weight), job.fraction_bits);
  const Scale scale{divisor, static_cast<double>(job.clients) / divisor};

  Checksums found{};
  for_each_tile(at_most(cpu, n / kTileWords), n, kSumWords, [&](size_t begin, size_t end) {
    uint64_t sums[kSumWords];
    vectorised(backend, [&] {
      add_parts(job, begin, {sums, end - begin});
      if (job.weight <= 0) return;
      for_each_piece(job.means, begin, end, [&](const Segment& s, size_t first, size_t count) {
        decode({sums + (s.position + first - begin), count}, job.weight, scale, s, first);
      });
    });
    found.add_atomically(fold_tile(backend, {sums, end - begin}, job.position + begin));
  });
  return found;
}

}  // namespace falkor::kernels
