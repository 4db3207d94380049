// Fills a tensor of any strides, on any device, from a generator.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/cpu_scope.h"
#include "ops/draw_request.h"
#include "ops/memory.h"
#include "ops/random/generator.h"

namespace falkor::ops {

using Generator = std::optional<at::Generator>;

inline void check_dtype(const char* op, const at::Tensor& tensor, bool supported) {
  TORCH_CHECK_NOT_IMPLEMENTED(supported, '"', op, "\" not implemented for '", tensor.scalar_type(),
                              "'");
}

inline void check_float(const char* op, const at::Tensor& tensor) {
  check_dtype(op, tensor, is_plain_float(tensor.scalar_type()));
}

inline void check_real(const char* op, const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  check_dtype(op, tensor, is_plain_float(type) || at::isIntegralType(type, /*includeBool=*/true));
}

inline void draw_contiguous(const at::Tensor& out, const DrawRequest& request,
                            at::TensorList parameters) {
  if (out.is_cpu()) return request.run(CpuScope::where(), with_huge_pages(out), parameters);
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("falkor::draw", "")
                             .typed<void(const at::Tensor&, const at::Tensor&, at::TensorList)>();
  const at::Tensor bytes = at::empty({sizeof request}, at::device(at::kCPU).dtype(at::kByte));
  store(bytes.mutable_data_ptr(), request);
  op.call(out, bytes, parameters);
  wipe(*static_cast<DrawRequest*>(bytes.mutable_data_ptr()));
}

// For work that reaches a GPU's kernels late or never: drawing nothing there makes the same check.
inline void refuse_graph_capture(const at::Tensor& like) {
  if (like.is_cuda()) draw_contiguous(at::empty({0}, like.options()), {}, {});
}

// Takes exactly one call number. Values go to the elements in row-major order, whatever the
// strides. Parameters are floats that broadcast to `out`.
inline void draw(const at::Tensor& out, const Generator& generator, const kernels::Sampler& sampler,
                 std::vector<at::Tensor> parameters = {}) {
  at::assert_no_internal_overlap(out);
  bool direct = out.is_contiguous();
  for (at::Tensor& parameter : parameters) {
    TORCH_CHECK(parameter.device() == out.device() || (parameter.is_cpu() && parameter.dim() == 0),
                "Expected all tensors to be on the same device, but found ", out.device(), " and ",
                parameter.device());
    parameter = parameter.to(out.device()).expand(out.sizes()).contiguous();
    direct &= at::get_overlap_status(out, parameter) != at::MemOverlapStatus::Partial;
  }
  DrawRequest request{SecureGenerator::of(generator).next_call(), sampler};
  if (!out.is_meta()) {
    const at::Tensor target = direct ? out : at::empty(out.sizes(), out.options());
    draw_contiguous(target, request, parameters);
    if (!direct) out.copy_(target);
  }
  wipe(request.call);
}

// For an op that has nothing to draw this time: parties with one key must still stay in step.
inline void skip_call(const Generator& generator) {
  kernels::Call unused = SecureGenerator::of(generator).next_call();
  wipe(unused);
}

}  // namespace falkor::ops
