// Samplers with parameters for each element. attempt() takes one block of keystream, and either
// sets `out` and returns true, or asks for another. Any parameters, NaN too, are soon accepted.
#pragma once

#include "kernels/random/bits.h"

namespace falkor::kernels {

template <size_t kCount>
struct RejectionSampler {
  static constexpr size_t kParameters = kCount;
};

struct BernoulliEach : RejectionSampler<1> {
  FALKOR_SHARED static bool attempt(const double* probability, TwoWords bits, double& out) {
    out = static_cast<double>(static_cast<int64_t>(bits.first.value() >> 2)) * 0x1p-62;
    out = out < *probability || *probability >= 1 ? 1 : 0;
    return true;
  }
};

namespace counts {

constexpr double kSmallestMeanToReject = 10;
constexpr double kHuge = 0x1p120;  // from here on, the deviation is lost in rounding

// The log of the Poisson probability of k, in Loader's form, where no large terms cancel.
FALKOR_SHARED double log_poisson(double k, double mean) {
  if (k < 16) {
    double factorial = 1;
    for (int i = 2; i <= k; ++i) factorial *= i;
    return (k * elementary::log(mean)) - mean - elementary::log(factorial);
  }
  const double r = 1 / (k * k);
  const double stirling = (1.0 / 12 - ((1.0 / 360 - ((1.0 / 1260 - (r / 1680)) * r)) * r)) / k;
  const double deviance =
      (k * elementary::log1p(larger((k - mean) / mean, 0x1p-53 - 1))) - (k - mean);
  return -deviance - (elementary::log(2 * elementary::kPi * k) / 2) - stirling;
}

// Inversion: walks up from 0, where P(k + 1) = P(k) (numerator - step k) / (k + 1).
FALKOR_SHARED bool search(Word bits, double mass, double numerator, double step, double& out) {
  double rest = unit_interval(bits);
  for (out = 0; rest >= mass; ++out) {
    rest -= mass;
    mass *= (numerator - (step * out)) / (out + 1);
    if (!(mass > 0x1p-100)) return false;  // rounding let it slip past the end
  }
  return true;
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

struct Poisson : RejectionSampler<1> {
  FALKOR_SHARED static bool attempt(const double* parameters, TwoWords bits, double& out) {
    const double mean = out = parameters[0];
    if (!(mean > 0 && mean < counts::kHuge)) return true;
    if (mean < counts::kSmallestMeanToReject) {
      return counts::search(bits.first, elementary::exp(-mean), mean, 0, out);
    }
    const double b = 0.931 + (2.53 * sqrt(mean));
    const counts::Proposal proposal(bits, -0.059 + (0.02483 * b), b, mean + 0.43);
    out = proposal.k;
    if (proposal.is_squeezed(0.9277 - (3.6224 / (b - 2)))) return true;
    if (out < 0 || (proposal.us < 0.013 && proposal.v > proposal.us)) return false;
    const double hat = 1.1239 + (1.1328 / (b - 3.4));
    return elementary::log(proposal.v * hat / proposal.slope) <= counts::log_poisson(out, mean);
  }
};

struct Binomial : RejectionSampler<2> {
  FALKOR_SHARED static bool attempt(const double* parameters, TwoWords bits, double& out) {
    const double n = floor(parameters[0]), p = parameters[1];
    if (n <= 0 || p <= 0 || p >= 1) {
      out = n <= 0 || p <= 0 ? 0 : parameters[0];
      return true;
    }
    const bool accepted = attempt_rarer_side(n, smaller(p, 1 - p), bits, out);
    if (p > 0.5 && n < INFINITY) out = n - out;
    return accepted;
  }

 private:
  FALKOR_SHARED static bool attempt_rarer_side(double n, double p, TwoWords bits, double& out) {
    const double mean = out = n * p, odds = p / (1 - p);
    if (!(mean < counts::kHuge)) return true;
    if (mean < counts::kSmallestMeanToReject) {
      const double none = elementary::exp(n * elementary::log1p(-p));
      return counts::search(bits.first, none, n * odds, odds, out);
    }
    const double deviation = sqrt(mean * (1 - p)), b = 1.15 + (2.53 * deviation);
    const counts::Proposal proposal(bits, -0.0873 + (0.0248 * b) + (0.01 * p), b, mean + 0.5);
    out = proposal.k;
    if (out < 0 || out > n) return false;
    if (proposal.is_squeezed(0.92 - (4.2 / b))) return true;
    const double hat = (2.83 + (5.1 / b)) * deviation;
    return elementary::log(proposal.v * hat / proposal.slope) <=
           log_mass(out, n, mean) - log_mass(floor(mean + p), n, mean);
  }

  // Up to a constant, the successes and the failures are independent Poisson counts.
  FALKOR_SHARED static double log_mass(double k, double n, double mean) {
    return counts::log_poisson(k, mean) + counts::log_poisson(n - k, n - mean);
  }
};

// A gamma of scale 1, or its log, which does not underflow for small shapes.
struct Gamma : RejectionSampler<1> {
  bool as_log;
  double lowest;

  FALKOR_SHARED bool attempt(const double* parameters, TwoWords bits, double& out) const {
    const double shape = out = parameters[0];
    if (!(shape < INFINITY)) return true;
    double ratio = 0, log_ratio = -INFINITY;  // the sample, over the shape if that is above 1
    if (shape > 1 ? !cheng(shape, bits, log_ratio, ratio)
                  : shape > 0 && !ahrens_dieter(shape, bits, log_ratio, ratio)) {
      return false;
    }
    const double factor = larger(shape, 1.0);
    out = as_log ? log_ratio + elementary::log(factor) : factor * ratio;
    out = larger(out, lowest);
    return true;
  }

 private:
  // Algorithm GB (1977).
  FALKOR_SHARED static bool cheng(double shape, TwoWords bits, double& v, double& ratio) {
    const double near = positive_fraction<double>(bits.first) / 2;
    const double logit =
        elementary::log(near / (1 - near)) * (1 - (2 * static_cast<int>(bits.first.low & 1)));
    v = logit * (1 / sqrt((2 * shape) - 1));
    ratio = elementary::exp(v);
    // For large shapes v is tiny, and the subtraction would leave only rounding errors.
    const double tail = shape > 1e5 ? elementary::exp_tail_near_zero(v) : ratio - 1 - v;
    const double hat = 4 * near * (1 - near) * positive_fraction<double>(bits.second);
    return hat - 1 <= -shape * tail || elementary::log(hat) <= -shape * tail;
  }

  // Algorithm GS (1974).
  FALKOR_SHARED static bool ahrens_dieter(double shape, TwoWords bits, double& log_x, double& x) {
    constexpr double kInverseE = 0.36787944117144232160;
    const double bound = 1 + (shape * kInverseE), test = exponential<double>(bits.second);
    const double p = bound * positive_fraction<double>(bits.first);
    if (p <= 1) {
      log_x = elementary::log(p) / shape;
      x = elementary::exp(log_x);
      return test >= x;
    }
    if (p >= bound) return false;
    x = -elementary::log((bound - p) / shape);
    log_x = elementary::log(x);
    return test >= (1 - shape) * log_x;
  }
};

}  // namespace falkor::kernels
