// Sends one of torch's random ops to our kernel whenever its generator is ours.
#pragma once

#include <ATen/core/Generator.h>
#include <torch/library.h>

#include "ops/storage.h"

namespace falkor::ops {

// A boxed call, as from torch.ops or a dispatch mode, takes its dispatch keys from the tensors
// alone. It would reach torch's own kernel, which casts any CPU generator to a Mersenne Twister. So
// BackendSelect, which every call passes, puts the generator's key back. It is also the one place
// that sees the tensors of every sampler, so it checks their storage.
template <class Op, class Schema = typename Op::schema>
struct RestoreKey;

template <class Op, class Result, class... Arguments>
struct RestoreKey<Op, Result(Arguments...)> {
  static Result call(c10::DispatchKeySet keys, Arguments... arguments) {
    keys = keys &
           c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
    if ((is_custom(arguments) || ...)) {
      TORCH_CHECK(!(is_freed_tensor(arguments) || ...), kFreed);  // RuntimeError, as from torch
      keys = keys.add(c10::DispatchKey::CustomRNGKeyId);
    }
    return Op::redispatch(keys, std::forward<Arguments>(arguments)...);
  }

 private:
  template <class Argument>
  static bool is_custom(const Argument& argument) {
    if constexpr (std::is_same_v<Argument, std::optional<at::Generator>>) {
      return argument && argument->defined() &&
             argument->key_set().has(c10::DispatchKey::CustomRNGKeyId);
    }
    return false;
  }

  template <class Argument>
  static bool is_freed_tensor(const Argument& argument) {
    if constexpr (std::is_same_v<Argument, at::Tensor>) return is_freed(argument);
    return false;
  }
};

// Op is one of the structs in at::_ops.
template <class Op, class Kernel>
void take_over(torch::Library& library, Kernel kernel) {
  const std::string overload = Op::overload_name;
  const std::string name = Op::name + (overload.empty() ? "" : "." + overload);
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CustomRNGKeyId, kernel));
  library.impl(name.c_str(),
               torch::dispatch(c10::DispatchKey::BackendSelect, TORCH_FN(RestoreKey<Op>::call)));
}

}  // namespace falkor::ops
