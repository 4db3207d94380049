// The distributions with a parameter for each element, and the layers that draw noise.
#pragma once

#include <ATen/ops/_fused_dropout_ops.h>
#include <ATen/ops/_sample_dirichlet_ops.h>
#include <ATen/ops/_standard_gamma_ops.h>
#include <ATen/ops/binomial_ops.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/poisson_ops.h>
#include <ATen/ops/rrelu_with_noise_ops.h>

#include "ops/random/scalar_distributions.h"

namespace falkor::ops {

// NaN is within no range. On a GPU this waits for the answer.
inline bool all_within(const at::Tensor& values, double low, double high) {
  if (values.is_meta() || values.numel() == 0) return true;
  refuse_graph_capture(values);
  return values.min().item<double>() >= low && values.max().item<double>() <= high;
}

inline double smallest_normal(const at::Tensor& like) {
  return with_float_type(
      like, [](auto zero) -> double { return std::numeric_limits<decltype(zero)>::min(); });
}

inline at::Tensor contiguous_like(const at::Tensor& like) {
  return at::empty_like(like, at::MemoryFormat::Contiguous);
}

inline at::Tensor& bernoulli_each(at::Tensor& self, const at::Tensor& p, Generator g) {
  check_real("bernoulli_", self);
  check_float("bernoulli's probabilities", p);
  TORCH_CHECK(all_within(p, 0, 1), "Expected p_in >= 0 && p_in <= 1 to be true, but got false.");
  draw(self, g, kernels::BernoulliEach{}, {p.to(self.device())});
  return self;
}

inline at::Tensor& bernoulli_out(const at::Tensor& p, Generator g, at::Tensor& out) {
  out.resize_(p.sizes());
  return bernoulli_each(out, p, std::move(g));
}

inline at::Tensor poisson(const at::Tensor& rate, Generator g) {
  check_float("poisson", rate);
  TORCH_CHECK(all_within(rate, 0, INFINITY),
              "invalid Poisson rate, expected rate to be non-negative");
  at::Tensor out = contiguous_like(rate);
  draw(out, g, kernels::Poisson{}, {rate});
  return out;
}

inline at::Tensor binomial(const at::Tensor& count, const at::Tensor& prob, Generator g) {
  constexpr const char* kOnlyFloats = "binomial only supports floating-point dtypes for ";
  TORCH_CHECK_VALUE(count.is_floating_point(), kOnlyFloats, "count, got: ", count.scalar_type());
  TORCH_CHECK_VALUE(prob.is_floating_point(), kOnlyFloats, "prob, got: ", prob.scalar_type());
  TORCH_CHECK(count.dtype() == prob.dtype(), "Found dtype ", prob.scalar_type(), " but expected ",
              count.scalar_type());
  check_float("binomial", count);
  at::Tensor out = at::empty(at::infer_size(count.sizes(), prob.sizes()), count.options());
  draw(out, g, kernels::Binomial{}, {count, prob});
  return out;
}

inline at::Tensor standard_gamma(const at::Tensor& shape, Generator g) {
  check_float("_standard_gamma", shape);
  at::Tensor out = contiguous_like(shape);
  draw(out, g, kernels::Gamma<false>{{}, smallest_normal(shape)}, {shape});
  return out;
}

// Normalised as logs: small concentrations would otherwise all underflow, and come out equal.
inline at::Tensor sample_dirichlet(const at::Tensor& concentration, Generator g) {
  check_float("_sample_dirichlet", concentration);
  const at::Tensor logs =
      at::empty(concentration.sizes(), concentration.options().dtype(at::kDouble));
  draw(logs, g, kernels::Gamma<true>{{}, std::numeric_limits<double>::lowest()}, {concentration});
  const double below_one = with_float_type(concentration, [](auto zero) {
    return 1 - (static_cast<double>(std::numeric_limits<decltype(zero)>::epsilon()) / 2);
  });
  return logs.softmax(-1)
      .clamp_(smallest_normal(concentration), below_one)
      .to(concentration.dtype());
}

inline at::Tensor rrelu(const at::Tensor& self, at::Tensor& noise, const at::Scalar& lower,
                        const at::Scalar& upper, bool training, Generator g) {
  TORCH_CHECK(self.sizes() == noise.sizes(),
              "noise tensor shape must match self tensor shape. Got self.shape = ", self.sizes(),
              " noise.shape = ", noise.sizes());
  const double low = lower.toDouble(), high = upper.toDouble();
  if (!training) {
    skip_call(g);
    return at::leaky_relu(self, (low + high) / 2);
  }
  check_float("rrelu_with_noise", self);
  noise.uniform_(low, high, std::move(g)).masked_fill_(self.le(0).logical_not_(), 1);
  return self.mul(noise).to(self.dtype());
}

inline at::Tensor& rrelu_out(const at::Tensor& self, at::Tensor& noise, const at::Scalar& lower,
                             const at::Scalar& upper, bool training, Generator g, at::Tensor& out) {
  at::native::resize_output(out, self.sizes());
  return out.copy_(rrelu(self, noise, lower, upper, training, std::move(g)));
}

inline at::Tensor& rrelu_in_place(at::Tensor& self, at::Tensor& noise, const at::Scalar& lower,
                                  const at::Scalar& upper, bool training, Generator g) {
  return rrelu_out(self, noise, lower, upper, training, std::move(g), self);
}

inline std::tuple<at::Tensor, at::Tensor> fused_dropout(const at::Tensor& self, double keep,
                                                        Generator g) {
  check_float("_fused_dropout", self);
  const at::Tensor mask = at::empty_like(self, at::dtype(at::kByte)).bernoulli_(keep, std::move(g));
  return {self.mul(mask).mul_(keep > 0 ? 1 / keep : 0), mask};
}

inline void register_tensor_distributions(torch::Library& library) {
  take_over<at::_ops::bernoulli__Tensor>(library, bernoulli_each);
  take_over<at::_ops::bernoulli_out>(library, bernoulli_out);
  take_over<at::_ops::poisson>(library, poisson);
  take_over<at::_ops::binomial>(library, binomial);
  take_over<at::_ops::_standard_gamma>(library, standard_gamma);
  take_over<at::_ops::_sample_dirichlet>(library, sample_dirichlet);
  take_over<at::_ops::rrelu_with_noise>(library, rrelu);
  take_over<at::_ops::rrelu_with_noise_out>(library, rrelu_out);
  take_over<at::_ops::rrelu_with_noise_>(library, rrelu_in_place);
  take_over<at::_ops::_fused_dropout>(library, fused_dropout);
}

}  // namespace falkor::ops
