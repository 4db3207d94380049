// The ops on masked vectors that run on every device: falkor::mask_update and falkor::fold.
#pragma once

#include <ATen/core/grad_mode.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "kernels/masking/mask_update.h"
#include "ops/memory.h"
#include "ops/tensors.h"

namespace falkor::ops {

// The place of a tensor of real numbers after `earlier` ones, still without its data.
inline kernels::Segment next_segment(const kernels::Segments& earlier, const at::Tensor& numbers,
                                     bool compact) {
  return {nullptr,
          {},
          kernels::payload_words(earlier),
          static_cast<size_t>(numbers.numel()),
          compact && numbers.is_floating_point()};
}

// In strips where the last dimension is far apart in memory, so that the rows read stay cached.
inline at::Tensor copy_in_strips(const at::Tensor& to, const at::Tensor& from) {
  constexpr int64_t kStrip = 64, kFarApart = 64, kFewest = 1 << 18;
  if (!from.is_cpu() || !to.is_cpu() || from.numel() < kFewest || from.stride(-1) < kFarApart ||
      from.numel() / from.size(-1) < kFarApart) {
    return to.copy_(from);
  }
  for (int64_t first = 0; first < from.size(-1); first += kStrip) {
    const int64_t width = std::min(kStrip, from.size(-1) - first);
    to.narrow(-1, first, width).copy_(from.narrow(-1, first, width));
  }
  return to;
}

// What the kernel cannot read where it lies, torch widens into the tensor's own place in `words`.
// So any dtype, strides and device work, and only paired doubles cost a temporary copy.
inline at::Tensor readable(const at::Tensor& numbers, const kernels::Segment& segment,
                           const at::Tensor& words) {
  const at::ScalarType type = numbers.scalar_type();
  const bool known = is_plain_float(type) || type == at::kLong || type == at::kUInt64;
  if (known && numbers.is_contiguous() && numbers.device() == words.device()) return numbers;
  if (segment.paired && type == at::kDouble) return numbers.to(words.device()).contiguous();
  const at::ScalarType integer = type == at::kUInt64 ? type : at::kLong;
  const at::ScalarType real = segment.paired ? at::kFloat : at::kDouble;
  const at::Tensor place =
      words.narrow(0, static_cast<int64_t>(segment.position), static_cast<int64_t>(segment.words()))
          .view(numbers.is_floating_point() ? real : integer)
          .narrow(0, 0, numbers.numel())
          .view(numbers.sizes());
  return copy_in_strips(place, numbers);
}

// Points a segment at its entry of `starts`, in the form of `numbers`, and returns what holds that.
// There are no starts, or one for each tensor, which is empty if it has none.
inline at::Tensor attach_start(kernels::Segment& segment, at::TensorList starts, size_t index,
                               const at::Tensor& numbers) {
  if (index >= starts.size() || starts[index].numel() == 0) return {};
  at::Tensor start = as_real(starts[index]);
  if (start.dtype() != numbers.dtype() || start.device() != numbers.device()) {
    start = start.to(numbers.options());
  }
  start = start.contiguous();
  TORCH_CHECK_VALUE(start.numel() == numbers.numel(), "a start must have its tensor's size");
  segment.start = start.const_data_ptr();
  return start;
}

// Returns `n` words from `position` on, the two checksums that they had unmasked, and the first
// tensor that does not fit, or -1. With a `lane_limit`, floats are paired, and `seed` decides how
// they are rounded.
template <class Scope>
std::tuple<at::Tensor, int64_t, int64_t, int64_t> mask_update(
    at::TensorList update, at::TensorList starts, const at::Tensor& keys, const at::Tensor& ivs,
    int64_t position, int64_t n, int64_t weight, int64_t fraction_bits, int64_t limit,
    std::optional<int64_t> lane_limit, int64_t seed, double factor) {
  const StreamTensors masks(keys, ivs);
  const Scope scope(keys.device());
  const at::NoGradGuard no_gradients;
  std::vector<at::Tensor> numbers, held;
  kernels::Segments segments;
  for (const at::Tensor& tensor : update) {
    numbers.push_back(as_real(tensor));
    segments.push_back(next_segment(segments, numbers.back(), lane_limit.has_value()));
  }
  const auto filled = static_cast<int64_t>(kernels::payload_words(segments));
  TORCH_CHECK_VALUE(position >= 0 && position % 2 == 0 && n >= filled,
                    "position must be even, and n must leave room for the update");
  const at::Tensor words = empty_words(n, keys.device());
  if (words.is_cpu()) {
    std::fill(write_words(words).begin() + filled, write_words(words).end(), 0);
  } else if (n > filled) {
    words.narrow(0, filled, n - filled).zero_();
  }
  // The checksums and then a flag for each tensor, so that a GPU is waited for once.
  at::Tensor report = at::zeros({2 + static_cast<int64_t>(update.size())}, words.options());
  auto* checksums = static_cast<kernels::Checksums*>(report.mutable_data_ptr());
  for (size_t i = 0; i < segments.size(); ++i) {
    numbers[i] = readable(numbers[i], segments[i], words);
    segments[i].data = const_cast<void*>(numbers[i].const_data_ptr());
    segments[i].format = format_of(numbers[i].scalar_type());
    held.push_back(attach_start(segments[i], starts, i, numbers[i]));
  }
  const auto bits = static_cast<int>(fraction_bits);
  kernels::mask_update(scope.where(),
                       {std::move(segments), kernels::Encoder(weight, bits, limit, factor),
                        kernels::PairEncoder(weight, bits, lane_limit.value_or(0), seed),
                        masks.streams(), static_cast<uint64_t>(position), write_words(words),
                        checksums, reinterpret_cast<uint32_t*>(checksums + 1)});
  report = report.cpu();
  const int64_t* found = report.const_data_ptr<int64_t>();
  const auto* flags = reinterpret_cast<const uint32_t*>(found + 2);
  const uint32_t* refused = std::find(flags, flags + update.size(), 1U);
  return {words, found[0], found[1], refused == flags + update.size() ? -1 : refused - flags};
}

template <class Scope>
at::Tensor fold(const at::Tensor& words, const std::optional<at::Tensor>& total, int64_t position) {
  if (total) {
    TORCH_CHECK_VALUE(total->device() == words.device() && total->sizes() == words.sizes(),
                      "words and total must have one shape and device");
  }
  const Scope scope(words.device());
  at::Tensor checksums = at::zeros({2}, words.options());
  kernels::fold(scope.where(), {read_words(words), static_cast<uint64_t>(position),
                                static_cast<kernels::Checksums*>(checksums.mutable_data_ptr()),
                                total ? write_words(*total).data : nullptr});
  return checksums;
}

template <class Scope>
void register_payload(torch::Library& library) {
  library.impl("mask_update", mask_update<Scope>);
  library.impl("fold", fold<Scope>);
}

}  // namespace falkor::ops
