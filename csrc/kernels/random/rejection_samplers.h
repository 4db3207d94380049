// Samplers with parameters for each element. An attempt takes one block of keystream. Any
// parameters, NaN too, are soon accepted.
//
// triage() either settles an attempt or names one of kCases, and finish<case>() then accepts or
// rejects it. Neither branches, so a CPU can sort elements by case and run each as vector code.
#pragma once

#include "kernels/random/bits.h"

namespace falkor::kernels {

constexpr int kSettled = -1;

template <size_t kParameterCount, int kCaseCount>
struct RejectionSampler {
  static constexpr size_t kParameters = kParameterCount;
  static constexpr int kCases = kCaseCount;
};

// One whole attempt. Returns whether `out` is the sample.
template <int kCase = 0, class S>
FALKOR_SHARED bool attempt(const S& sampler, const double* parameters, TwoWords bits, double& out,
                           int chosen = kSettled) {
  if constexpr (kCase == 0) chosen = sampler.triage(parameters, bits, out);
  if constexpr (kCase == S::kCases) {
    return true;
  } else {
    return chosen == kCase ? sampler.template finish<kCase>(parameters, bits, out)
                           : attempt<kCase + 1>(sampler, parameters, bits, out, chosen);
  }
}

struct BernoulliEach : RejectionSampler<1, 0> {
  FALKOR_SHARED static int triage(const double* probability, TwoWords bits, double& out) {
    const double uniform = (static_cast<int32_t>(bits.first.high >> 1) * 0x1p-31) +
                           (static_cast<int32_t>((bits.first.value() >> 2) & INT32_MAX) * 0x1p-62);
    out = smaller(uniform, 1 - 0x1p-53) < *probability ? 1 : 0;
    return kSettled;
  }
};

namespace counts {

enum Case : uint8_t { kShortSearch, kLongSearch, kExactTest, kCases };

constexpr double kSmallestMeanToReject = 10;
constexpr double kHuge = 0x1p120;  // from here on, the deviation is lost in rounding

FALKOR_SHARED int case_for(double mean, bool is_squeezed) {
  const int search = mean < 1 ? kShortSearch : kLongSearch;
  const int rejection = is_squeezed ? kSettled : kExactTest;
  return mean < kSmallestMeanToReject ? search : rejection;
}

// A shortcut for the search, since P(0) is at least 1 - mean.
FALKOR_SHARED bool is_zero(double mean, TwoWords bits) {
  return unit_interval(bits.first) < 1 - mean;
}

// The log of the Poisson probability of k. From 16 on it is in Loader's form, where no large terms
// cancel.
FALKOR_SHARED double log_poisson(double k, double mean) {
  constexpr int kFirstLarge = 16;
  double factorial = 1;
  FALKOR_UNROLL
  for (int i = 2; i < kFirstLarge; ++i) factorial *= i <= k ? i : 1.0;
  const double inverse = 1 / k, r = inverse * inverse;
  const double stirling =
      (1.0 / 12 - ((1.0 / 360 - ((1.0 / 1260 - (r / 1680)) * r)) * r)) * inverse;
  const bool is_small = k < kFirstLarge;
  const double excess = larger((k - mean) / mean, 0x1p-53 - 1);
  const double power = k * elementary::log1p(is_small ? mean - 1 : excess);
  const double scale = elementary::log(is_small ? factorial : 2 * elementary::kPi * k);
  return is_small ? power - mean - scale : -(power - (k - mean)) - (scale / 2) - stirling;
}

// Inversion: walks up from 0, where P(k + 1) = P(k) (numerator - step k) / (k + 1). Less than 2^-56
// lies past the last step, so only rounding gets there, and that is rejected.
template <int kCase>
FALKOR_SHARED bool search(Word bits, double mass, double numerator, double step, double& out) {
  constexpr int kSteps = kCase == kShortSearch ? 19 : 48;
  double rest = unit_interval(bits), count = 0;
  FALKOR_UNROLL
  for (int k = 0; k < kSteps; ++k) {
    rest -= mass;
    count += rest >= 0 ? 1 : 0;
    mass *= (numerator - (step * k)) * (1.0 / (k + 1));
  }
  out = count;
  return count < kSteps;
}

// A proposal of Hoermann's transformed rejection (1993), under his names.
struct Proposal {
  double k, v, us, slope;

  FALKOR_SHARED Proposal(TwoWords bits, double a, double b, double c) {
    const double u = unit_interval(bits.first) - 0.5 + 0x1p-54;
    v = positive_fraction<double>(bits.second);
    us = 0.5 - fabs(u);
    k = floor((((2 * a / us) + b) * u) + c);
    slope = (a / (us * us)) + b;
  }

  [[nodiscard]] FALKOR_SHARED bool is_squeezed(double v_r) const { return us >= 0.07 && v <= v_r; }
};

}  // namespace counts

struct Poisson : RejectionSampler<1, counts::kCases> {
  FALKOR_SHARED static int triage(const double* parameters, TwoWords bits, double& out) {
    const double mean = parameters[0], b = width(mean);
    const counts::Proposal proposal = propose(mean, bits);
    const int chosen = counts::case_for(mean, proposal.is_squeezed(0.9277 - (3.6224 / (b - 2))));
    const bool is_random = mean > 0 && mean < counts::kHuge;
    const bool is_zero = counts::is_zero(mean, bits);
    const double sample = is_zero ? 0 : proposal.k;
    out = is_random ? sample : mean;
    return is_random && !is_zero ? chosen : kSettled;
  }

  template <int kCase>
  FALKOR_SHARED static bool finish(const double* parameters, TwoWords bits, double& out) {
    const double mean = parameters[0];
    if constexpr (kCase == counts::kExactTest) {
      const counts::Proposal proposal = propose(mean, bits);
      const double hat = 1.1239 + (1.1328 / (width(mean) - 3.4));
      const double test = elementary::log(proposal.v * hat / proposal.slope);
      const double mass = counts::log_poisson(out = proposal.k, mean);
      return out >= 0 && (proposal.us >= 0.013 || proposal.v <= proposal.us) && test <= mass;
    } else {
      return counts::search<kCase>(bits.first, elementary::exp(-mean), mean, 0, out);
    }
  }

 private:
  FALKOR_SHARED static double width(double mean) { return 0.931 + (2.53 * sqrt(mean)); }

  FALKOR_SHARED static counts::Proposal propose(double mean, TwoWords bits) {
    const double b = width(mean);
    return {bits, -0.059 + (0.02483 * b), b, mean + 0.43};
  }
};

struct Binomial : RejectionSampler<2, counts::kCases> {
  FALKOR_SHARED static int triage(const double* parameters, TwoWords bits, double& out) {
    const RarerSide side(parameters);
    const counts::Proposal proposal = side.propose(bits);
    const bool is_squeezed = side.holds(proposal.k) && proposal.is_squeezed(0.92 - (4.2 / side.b));
    const int chosen = counts::case_for(side.mean, is_squeezed);
    const bool is_none = side.n <= 0 || parameters[1] <= 0, is_all = parameters[1] >= 1;
    const bool is_random = side.mean < counts::kHuge;
    const bool is_zero = counts::is_zero(side.mean, bits);
    const double count = is_random ? proposal.k : side.mean;
    out = is_all ? parameters[0] : side.successes(is_zero ? 0 : count);
    out = is_none ? 0 : out;
    return is_none || is_all || is_zero || !is_random ? kSettled : chosen;
  }

  template <int kCase>
  FALKOR_SHARED static bool finish(const double* parameters, TwoWords bits, double& out) {
    const RarerSide side(parameters);
    if constexpr (kCase == counts::kExactTest) {
      const counts::Proposal proposal = side.propose(bits);
      const double hat = (2.83 + (5.1 / side.b)) * side.deviation;
      const double test = elementary::log(proposal.v * hat / proposal.slope);
      const double mass = side.log_mass(proposal.k) - side.log_mass(floor(side.mean + side.p));
      out = side.successes(proposal.k);
      return side.holds(proposal.k) && test <= mass;
    } else {
      const double none = elementary::exp(side.n * elementary::log1p(-side.p));
      const double odds = side.p / (1 - side.p);
      const bool found = counts::search<kCase>(bits.first, none, side.n * odds, odds, out);
      out = side.successes(out);
      return found;
    }
  }

 private:
  // The count of successes or of failures, whichever is likely to be smaller.
  struct RarerSide {
    double n, p, mean, deviation, b;
    bool counts_failures;

    FALKOR_SHARED explicit RarerSide(const double* parameters)
        : n(floor(parameters[0])),
          p(smaller(parameters[1], 1 - parameters[1])),
          mean(n * p),
          deviation(sqrt(mean * (1 - p))),
          b(1.15 + (2.53 * deviation)),
          counts_failures(parameters[1] > 0.5 && n < INFINITY) {}

    [[nodiscard]] FALKOR_SHARED counts::Proposal propose(TwoWords bits) const {
      return {bits, -0.0873 + (0.0248 * b) + (0.01 * p), b, mean + 0.5};
    }
    [[nodiscard]] FALKOR_SHARED bool holds(double k) const { return k >= 0 && k <= n; }
    [[nodiscard]] FALKOR_SHARED double successes(double k) const {
      return counts_failures ? n - k : k;
    }
    // Up to a constant, the successes and the failures are independent Poisson counts.
    [[nodiscard]] FALKOR_SHARED double log_mass(double k) const {
      return counts::log_poisson(k, mean) + counts::log_poisson(n - k, n - mean);
    }
  };
};

// A gamma of scale 1, or its log, which does not underflow for small shapes.
template <bool kAsLog>
struct Gamma : RejectionSampler<1, 2> {
  static constexpr int kUpToOne = 0, kAboveOne = 1;

  double lowest;

  FALKOR_SHARED int triage(const double* parameters, TwoWords /*bits*/, double& out) const {
    const double shape = parameters[0];
    const int chosen = shape > 1 ? kAboveOne : kUpToOne;
    out = shape < INFINITY ? larger<double>(kAsLog ? -INFINITY : 0, lowest) : shape;
    return shape > 0 && shape < INFINITY ? chosen : kSettled;
  }

  template <int kCase>
  FALKOR_SHARED bool finish(const double* parameters, TwoWords bits, double& out) const {
    double x = 0, log_x = 0;
    const bool accepted = kCase == kAboveOne ? cheng(parameters[0], bits, log_x, x)
                                             : ahrens_dieter(parameters[0], bits, log_x, x);
    out = larger(kAsLog ? log_x : x, lowest);
    return accepted;
  }

 private:
  // Algorithm GB (1977).
  FALKOR_SHARED static bool cheng(double shape, TwoWords bits, double& log_x, double& x) {
    const double near = positive_fraction<double>(bits.first) / 2;
    const double logit =
        elementary::log(near / (1 - near)) * (1 - (2 * static_cast<int>(bits.first.low & 1)));
    const double v = logit * (1 / sqrt((2 * shape) - 1)), ratio = elementary::exp(v);
    // For large shapes v is tiny, and the subtraction would leave only rounding errors.
    const double tail = shape > 1e5 ? elementary::exp_tail_near_zero(v) : ratio - 1 - v;
    const double hat = 4 * near * (1 - near) * positive_fraction<double>(bits.second);
    x = shape * ratio;
    log_x = v + elementary::log(shape);
    return elementary::log(hat) <= -shape * tail;
  }

  // Algorithm GS (1974).
  FALKOR_SHARED static bool ahrens_dieter(double shape, TwoWords bits, double& log_x, double& x) {
    constexpr double kInverseE = 0.36787944117144232160;
    const double bound = 1 + (shape * kInverseE), test = exponential<double>(bits.second);
    const double p = bound * positive_fraction<double>(bits.first);
    const bool is_low = p <= 1;
    const double first = elementary::log(is_low ? p : (bound - p) / shape);
    const double low_log = first / shape, low = elementary::exp(low_log);
    const double high_log = elementary::log(-first);
    x = is_low ? low : -first;
    log_x = is_low ? low_log : high_log;
    const double high_test = p < bound ? (1 - shape) * high_log : INFINITY;
    return test >= (is_low ? low : high_test);
  }
};

}  // namespace falkor::kernels
