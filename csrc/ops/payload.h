// The ops on masked vectors that run on every device: falkor::mask_update and falkor::fold.
#pragma once

#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "kernels/mask_update.h"
#include "ops/memory.h"
#include "ops/tensors.h"

namespace falkor::ops {

// What the kernel cannot read where it lies, torch widens into the tensor's own place in `words`.
// So any dtype, strides and device work, and none costs a temporary copy.
inline kernels::Segment readable_segment(at::Tensor numbers, const at::Tensor& words,
                                         int64_t position) {
  const at::ScalarType type = numbers.scalar_type();
  const bool readable = is_plain_float(type) || type == at::kLong || type == at::kUInt64;
  if (!readable || !numbers.is_contiguous() || numbers.device() != words.device()) {
    const at::ScalarType integer = type == at::kUInt64 ? type : at::kLong;
    numbers = words.narrow(0, position, numbers.numel())
                  .view(numbers.is_floating_point() ? at::kDouble : integer)
                  .view(numbers.sizes())
                  .copy_(numbers);
  }
  return {const_cast<void*>(numbers.const_data_ptr()), format_of(numbers.scalar_type()),
          static_cast<size_t>(position), static_cast<size_t>(numbers.numel())};
}

template <class Scope>
std::tuple<at::Tensor, at::Tensor> mask_update(at::TensorList update, const at::Tensor& keys,
                                               const at::Tensor& ivs, int64_t weight,
                                               int64_t fraction_bits, int64_t limit) {
  const StreamTensors masks(keys, ivs);
  const Scope scope(keys.device());
  size_t n = kernels::kTrailerWords;
  for (const at::Tensor& tensor : update) n += as_real(tensor).numel();
  const at::Tensor words = empty_words(n, keys.device());
  const at::Tensor refused =
      at::zeros({static_cast<int64_t>(update.size())}, words.options().dtype(at::kInt));

  kernels::Segments segments;
  for (const at::Tensor& tensor : update) {
    const auto position = static_cast<int64_t>(kernels::payload_words(segments));
    segments.push_back(readable_segment(as_real(tensor), words, position));
  }
  kernels::mask_update(
      scope.where(),
      {std::move(segments), kernels::Encoder(weight, static_cast<int>(fraction_bits), limit),
       masks.streams(), write_words(words).data,
       static_cast<uint32_t*>(refused.mutable_data_ptr())});
  return {words, refused};
}

template <class Scope>
at::Tensor fold(const at::Tensor& words, const std::optional<at::Tensor>& total) {
  if (total) {
    TORCH_CHECK_VALUE(total->device() == words.device() && total->sizes() == words.sizes(),
                      "words and total must have one shape and device");
  }
  const Scope scope(words.device());
  at::Tensor checksums = at::zeros({2}, words.options());
  kernels::fold(scope.where(),
                {read_words(words), static_cast<kernels::Checksums*>(checksums.mutable_data_ptr()),
                 total ? write_words(*total).data : nullptr});
  return checksums;
}

template <class Scope>
void register_payload(torch::Library& library) {
  library.impl("mask_update", mask_update<Scope>);
  library.impl("fold", fold<Scope>);
}

}  // namespace falkor::ops
