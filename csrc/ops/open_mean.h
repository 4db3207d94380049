// falkor::open_mean, on the CPU.
#pragma once

#include "kernels/masking/open_mean.h"
#include "ops/payload.h"

namespace falkor::ops {

// The type that the kernel decodes into, for a mean that torch then narrows.
inline at::ScalarType decoded_type(const at::Tensor& mean) {
  if (!mean.is_floating_point()) return at::kLong;
  return mean.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

// Returns the checksums of as many words of the sum as the means take.
template <class Scope>
std::tuple<int64_t, int64_t> open_mean(at::TensorList parts, at::TensorList means,
                                       at::TensorList starts, int64_t position,
                                       int64_t fraction_bits, bool compact, int64_t weight,
                                       int64_t clients) {
  kernels::OpenMean job{
      {}, {}, static_cast<uint64_t>(position), static_cast<int>(fraction_bits), weight, clients};
  std::vector<at::Tensor> decoded, held;
  for (const at::Tensor& tensor : means) {
    const at::Tensor mean = with_huge_pages(as_real(tensor));
    TORCH_CHECK_VALUE(mean.is_contiguous(), "means must be contiguous");
    const at::ScalarType type = decoded_type(mean);
    decoded.push_back(type == mean.scalar_type()
                          ? mean
                          : with_huge_pages(at::empty(mean.sizes(), mean.options().dtype(type))));
    job.means.push_back(next_segment(job.means, mean, compact));
    job.means.back().data = decoded.back().mutable_data_ptr();
    job.means.back().format = format_of(type);
    held.push_back(attach_start(job.means.back(), starts, held.size(), decoded.back()));
    TORCH_CHECK_VALUE(type != at::kLong || !held.back().defined(), "only floats have a start");
  }
  for (const at::Tensor& part : parts) {
    const auto words = read_words(part);
    TORCH_CHECK_VALUE(words.size >= kernels::payload_words(job.means),
                      "each part must have the words of all the means");
    job.parts.push_back(words.data);
  }
  const kernels::Checksums found = kernels::open_mean(Scope(at::kCPU).where(), job);
  for (size_t i = 0; i < means.size(); ++i) {
    const at::Tensor mean = as_real(means[i]);
    if (decoded[i].scalar_type() != mean.scalar_type()) mean.copy_(decoded[i]);
  }
  return {static_cast<int64_t>(found.plain), static_cast<int64_t>(found.weighted)};
}

}  // namespace falkor::ops
