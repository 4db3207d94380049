// falkor::mask_sum and falkor::derive_keys. A Scope makes a device current and says how to run on
// it.
#pragma once

#include <torch/library.h>

#include "kernels/masking/derive_keys.h"
#include "kernels/masking/mask_sum.h"
#include "ops/memory.h"
#include "ops/tensors.h"

namespace falkor::ops {

template <class Scope>
at::Tensor mask_sum(const at::Tensor& keys, const at::Tensor& ivs, int64_t n, int64_t offset,
                    bool negate) {
  const StreamTensors inputs(keys, ivs);
  TORCH_CHECK_VALUE(n >= 0 && offset >= 0, "n and offset must be 0 or more, not ", n, " and ",
                    offset);
  const Scope scope(keys.device());
  at::Tensor sum = empty_words(n, keys.device());
  kernels::mask_sum(scope.where(),
                    {inputs.streams(), static_cast<uint64_t>(offset), write_words(sum),
                     negate ? kernels::Write::kNegatedSum : kernels::Write::kSum});
  return sum;
}

template <class Scope>
std::tuple<at::Tensor, at::Tensor> derive_keys(const at::Tensor& secrets, const at::Tensor& salts) {
  const at::Tensor secret_rows = byte_rows("secrets", secrets, kernels::kSecretBytes);
  const at::Tensor salt_rows = byte_rows("salts", salts, kAnyWidth);
  check_paired("secrets and salts", secrets, salts);
  const int64_t count = secrets.size(0);
  const auto salt_bytes = static_cast<size_t>(salts.size(1));
  TORCH_CHECK_VALUE(salt_bytes <= kernels::kMaxSaltBytes, "salts may have up to ",
                    kernels::kMaxSaltBytes, " bytes, not ", salt_bytes, "; hash longer ones first");
  const Scope scope(secrets.device());
  const at::Tensor keys = with_huge_pages(at::empty({count, aes::kKeyBytes}, secrets.options()));
  const at::Tensor ivs = with_huge_pages(at::empty({count, aes::kBlockBytes}, secrets.options()));
  kernels::derive_keys(scope.where(),
                       {secret_rows.const_data_ptr<uint8_t>(), salt_rows.const_data_ptr<uint8_t>(),
                        salt_bytes, static_cast<size_t>(count), keys.mutable_data_ptr<uint8_t>(),
                        ivs.mutable_data_ptr<uint8_t>()});
  return {keys, ivs};
}

template <class Scope>
void register_masks(torch::Library& library) {
  library.impl("mask_sum", mask_sum<Scope>);
  library.impl("derive_keys", derive_keys<Scope>);
}

}  // namespace falkor::ops
