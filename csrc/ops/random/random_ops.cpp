// Makes generators, and takes over torch's random ops whenever they are given one.
#define AT_PER_OPERATOR_HEADERS  // halves the time to compile

#include "ops/random/indices.h"

namespace falkor::ops {
namespace {

// A schema that returns a plain Generator aborts at load.
Generator make(const GeneratorState& state) { return at::make_generator<SecureGenerator>(state); }

Generator system_generator() { return make({}); }

Generator keyed_generator(const at::Tensor& key) {
  TORCH_CHECK(key.is_cpu() && key.is_contiguous() && key.nbytes() == aes::kKeyBytes, "not a key");
  check_storage(key);
  return make(GeneratorState::keyed(key.const_data_ptr()));
}

// Stands for a keyed generator of another process. It has no key, and refuses to draw.
Generator inherited_generator() {
  GeneratorState state;
  state.kind = GeneratorState::kKeyed;
  return at::make_generator<SecureGenerator>(state, SecureGenerator::kOtherProcess);
}

Generator seeded_generator() { return make(GeneratorState::seeded(0)); }

Generator restored_generator(const at::Tensor& state) {
  return make(GeneratorState::read(*state.unsafeGetTensorImpl()));
}

// Ops such as rand_like are written in terms of the ones that we implement. Any other kernel would
// take our generator for one of torch's own, so none is ever reached.
void run_composite(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (const auto key :
       {c10::DispatchKey::CompositeExplicitAutogradNonFunctional,
        c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::CompositeImplicitAutograd}) {
    if (op.hasKernelForDispatchKey(key)) return op.callBoxedForDispatchKey(key, *stack);
  }
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name(), " cannot use a falkor_torch generator");
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(falkor, library) {
  library.def("system_generator", system_generator);
  library.def("keyed_generator", keyed_generator);
  library.def("inherited_generator", inherited_generator);
  library.def("seeded_generator", seeded_generator);
  library.def("restored_generator", restored_generator);
}

TORCH_LIBRARY_FRAGMENT(aten, library) {
  register_scalar_distributions(library);
  register_tensor_distributions(library);
  register_indices(library);
}

TORCH_LIBRARY_IMPL(_, CustomRNGKeyId, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_composite>());
}

}  // namespace falkor::ops
