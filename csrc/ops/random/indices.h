// The ops that draw indices: randperm and multinomial.
#pragma once

#include <ATen/native/TensorFactories.h>
#include <ATen/ops/randperm_ops.h>
#include <ATen/ops/searchsorted.h>

#include "ops/random/tensor_distributions.h"

namespace falkor::ops {

inline at::Tensor& randperm_out(int64_t n, Generator g, at::Tensor& out) {
  TORCH_CHECK(n >= 0, "n must be non-negative, got", n);
  check_real("randperm", out);
  check_dtype("randperm", out, out.scalar_type() != at::kBool);
  at::native::check_supported_max_int_with_precision(n, out);
  out.resize_({n});
  at::assert_no_internal_overlap(out);
  if (out.is_meta()) {
    skip_call(g);
    return out;
  }
  refuse_graph_capture(out);
  const bool direct = out.is_cpu() && out.is_contiguous() && out.scalar_type() == at::kLong;
  const at::Tensor order =
      with_huge_pages(direct ? out : at::empty({n}, at::device(at::kCPU).dtype(at::kLong)));
  kernels::Call call = SecureGenerator::of(g).next_call();
  kernels::permute(call, {order.mutable_data_ptr<int64_t>(), static_cast<size_t>(n)});
  wipe(call);
  return direct ? out : out.copy_(order);
}

// Weights are scaled to integers, whose running sums are exact and so the same on every device.
inline at::Tensor choose_with_replacement(const at::Tensor& weights, int64_t count,
                                          const Generator& g) {
  const double scale = 0x1p62 / static_cast<double>(weights.size(-1));
  const at::Tensor ends = weights.mul_(scale).ceil_().to(at::kLong).cumsum_(-1);
  const at::Tensor totals = ends.narrow(-1, ends.size(-1) - 1, 1);
  const at::Tensor points =
      at::empty({weights.size(0), count}, weights.options()).uniform_(0, 1, g);
  return at::searchsorted(ends, points.mul_(totals).to(at::kLong).clamp_max_(totals.sub(1)),
                          /*out_int32=*/false, /*right=*/true);
}

// A race: each category arrives after an exponential time, at the rate of its weight.
inline at::Tensor choose_without_replacement(const at::Tensor& weights, int64_t count,
                                             const Generator& g) {
  return std::get<1>(weights.div_(contiguous_like(weights).exponential_(1, g)).topk(count));
}

inline at::Tensor multinomial(const at::Tensor& self, int64_t count, bool replacement,
                              Generator g) {
  TORCH_CHECK(self.dim() == 1 || self.dim() == 2, "prob_dist must be 1 or 2 dim");
  TORCH_CHECK(
      self.is_floating_point(),
      "multinomial only supports floating-point dtypes for input, got: ", self.scalar_type());
  check_float("multinomial", self);
  TORCH_CHECK(count > 0, "cannot sample n_sample <= 0 samples");
  TORCH_CHECK(replacement || count <= self.size(-1),
              "cannot sample n_sample > prob_dist.size(-1) samples without replacement");
  TORCH_CHECK(self.size(-1) <= (1 << 24), "number of categories cannot exceed 2^24");
  TORCH_CHECK(
      all_within(self, 0, std::numeric_limits<double>::max()),
      "invalid multinomial distribution: probability tensor contains either `inf`, `nan` or "
      "element < 0");
  constexpr const char* kNoMass = "invalid multinomial distribution (sum of probabilities <= 0)";
  const at::Tensor rows = self.dim() == 1 ? self.unsqueeze(0) : self;
  if (rows.size(0) == 0) return counted(at::empty({0, count}, self.options().dtype(at::kLong)), g);
  TORCH_CHECK(rows.size(1) > 0, kNoMass);
  const at::Tensor largest = rows.amax(-1, /*keepdim=*/true);
  TORCH_CHECK(all_within(largest.gt(0), 1, 1), kNoMass);

  const at::Tensor weights =
      at::empty(rows.sizes(), rows.options().dtype(at::kDouble)).copy_(rows).div_(largest);
  const at::Tensor chosen = replacement || count == 1
                                ? choose_with_replacement(weights, count, g)
                                : choose_without_replacement(weights, count, g);
  return self.dim() == 1 ? chosen.squeeze(0) : chosen;
}

inline at::Tensor& multinomial_out(const at::Tensor& self, int64_t count, bool replacement,
                                   Generator g, at::Tensor& out) {
  TORCH_CHECK(out.device() == self.device(), "multinomial arguments must have the same device");
  TORCH_CHECK(out.scalar_type() == at::kLong,
              "multinomial expects Long tensor out, got: ", out.scalar_type());
  const at::Tensor chosen = multinomial(self, count, replacement, std::move(g));
  out.resize_(chosen.sizes());
  return out.copy_(chosen);
}

inline void register_indices(torch::Library& library) {
  take_over<at::_ops::randperm_generator_out>(library, randperm_out);
  take_over<at::_ops::multinomial>(library, multinomial);
  take_over<at::_ops::multinomial_out>(library, multinomial_out);
}

}  // namespace falkor::ops
