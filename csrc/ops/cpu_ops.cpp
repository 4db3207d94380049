// Gives the schemas in falkor_torch/ops their CPU kernels.
#include "ops/cipher.h"
#include "ops/cpu_scope.h"
#include "ops/masks.h"
#include "ops/open_mean.h"

namespace falkor::ops {
namespace {

// The back end in use, and all that this CPU can run.
std::tuple<std::string, std::vector<std::string>> aes_backends() {
  std::vector<std::string> usable;
  for (const aes::Backend* backend : aes::usable_backends()) usable.emplace_back(backend->name);
  return {aes::backend().name, usable};
}

std::optional<int64_t> first_freed(at::TensorList tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (is_freed(tensors[i])) return static_cast<int64_t>(i);
  }
  return std::nullopt;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(falkor, library) {
  library.def("aes_backends", aes_backends);
  library.def("first_freed", first_freed);
  // For these views torch would otherwise hand over a copy, which reads the storage.
  for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    library.impl("first_freed", torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  }
}

TORCH_LIBRARY_IMPL(falkor, CPU, library) {
  register_ciphers<CpuScope>(library);
  register_masks<CpuScope>(library);
  register_payload<CpuScope>(library);
  library.impl("open_mean", open_mean<CpuScope>);
}

}  // namespace falkor::ops
