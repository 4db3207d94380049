// falkor::aes_ctr and falkor::legacy_cipher, over the bytes of tensors of any dtype.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <torch/library.h>

#include "kernels/random/cipher.h"
#include "ops/memory.h"
#include "ops/tensors.h"

namespace falkor::ops {

// A view that torch copies bit for bit, which it does not promise for bools and NaNs.
inline at::Tensor as_integers(const at::Tensor& tensor) {
  const at::Tensor real = as_real(tensor);
  switch (real.element_size()) {
    case 1: return real.view(at::kByte);
    case 2: return real.view(at::kShort);
    case 4: return real.view(at::kInt);
    default: return real.view(at::kLong);
  }
}

inline at::Tensor contiguous_bits(const at::Tensor& tensor) {
  check_storage(tensor);
  return tensor.is_contiguous() ? tensor : as_integers(tensor).contiguous();
}

// Calls run(buffers) with the bytes of both in row-major order. They may overlap in any way.
template <class Run>
void with_buffers(const at::Tensor& input, const at::Tensor& output, const Run& run) {
  TORCH_CHECK_VALUE(input.device() == output.device(),
                    "the input and the output must be on one device, not on ", input.device(),
                    " and ", output.device());
  check_storage(output);
  at::assert_no_internal_overlap(output);
  if (output.numel() == 0) return;
  const at::Tensor in = contiguous_bits(input);
  const bool shifted = in.const_data_ptr() != output.const_data_ptr() &&
                       at::get_overlap_status(in, output) != at::MemOverlapStatus::No;
  const bool direct = output.is_contiguous() && !shifted;
  const at::Tensor out = with_huge_pages(
      direct ? output : at::empty(as_real(output).sizes(), as_integers(output).options()));
  run(aes::Buffers{static_cast<const uint8_t*>(in.const_data_ptr()),
                   static_cast<uint8_t*>(out.mutable_data_ptr())});
  if (!direct) as_integers(output).copy_(out);
  if (!output.is_inference()) output.unsafeGetTensorImpl()->bump_version();  // for autograd
}

inline at::Tensor host_bytes(const at::Tensor& small) { return contiguous_bits(small).cpu(); }

inline aes::RoundKeys round_keys(const at::Tensor& key) {
  const size_t size = key.nbytes();
  TORCH_CHECK_VALUE(size == 16 || size == 24 || size == 32,
                    "key must have 16, 24 or 32 bytes, not ", size);
  return {static_cast<const uint8_t*>(host_bytes(key).const_data_ptr()), size};
}

template <class Scope>
void aes_ctr(const at::Tensor& data, const at::Tensor& key, const at::Tensor& iv,
             const at::Tensor& out) {
  TORCH_CHECK_VALUE(iv.nbytes() == aes::kBlockBytes, "iv must have 16 bytes, not ", iv.nbytes());
  TORCH_CHECK_VALUE(out.nbytes() == data.nbytes(), "out must have the ", data.nbytes(),
                    " bytes that data has, not ", out.nbytes());
  const auto counter =
      aes::Counter::from_iv(static_cast<const uint8_t*>(host_bytes(iv).const_data_ptr()));
  kernels::AesCtr job{round_keys(key), counter, {}, data.nbytes()};
  with_buffers(data, out, [&](aes::Buffers buffers) {
    job.buffers = buffers;
    const Scope scope(data.device());
    Scope::refuse_graph_capture();
    kernels::aes_ctr(scope.where(), job);
  });
  wipe(job.keys);
}

template <class Scope>
void legacy_cipher(const at::Tensor& data, const at::Tensor& key, int64_t mode,
                   const at::Tensor& out) {
  TORCH_CHECK_VALUE(key.nbytes() == 16, "key tensor must have 16 bytes, not ", key.nbytes());
  TORCH_CHECK_VALUE(
      ceil_div(data.nbytes(), aes::kBlockBytes) == ceil_div(out.nbytes(), aes::kBlockBytes),
      "the input and the output must have the same number of 16-byte blocks");
  TORCH_CHECK_VALUE(mode >= 0 && mode <= static_cast<int64_t>(kernels::LegacyMode::kCtr),
                    "no mode ", mode);
  kernels::LegacyCipher job{
      round_keys(key), static_cast<kernels::LegacyMode>(mode), {}, data.nbytes(), out.nbytes()};
  with_buffers(data, out, [&](aes::Buffers buffers) {
    job.buffers = buffers;
    kernels::legacy_cipher(Scope(data.device()).where(), job);
  });
  wipe(job.keys);
}

template <class Scope>
void register_ciphers(torch::Library& library) {
  library.impl("aes_ctr", aes_ctr<Scope>);
  library.impl("legacy_cipher", legacy_cipher<Scope>);
}

}  // namespace falkor::ops
