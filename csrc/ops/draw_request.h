// How the generator, which lives in the CPU library, asks either device to draw.
#pragma once

#include "kernels/random/draw.h"
#include "ops/tensors.h"

namespace falkor::ops {

// It crosses the dispatcher as the bytes of a CPU tensor. As integers, the key would show in a
// profiler's trace.
struct DrawRequest {
  kernels::Call call;
  kernels::Sampler sampler;

  static const DrawRequest& of(const at::Tensor& bytes) {
    TORCH_CHECK(bytes.is_cpu() && bytes.nbytes() == sizeof(DrawRequest), "not a request to draw");
    return *static_cast<const DrawRequest*>(bytes.const_data_ptr());
  }

  // The tensors are contiguous, of one size, and on that device.
  template <class Where>
  void run(Where where, const at::Tensor& out, at::TensorList parameters) const {
    if (out.numel() == 0) return;
    kernels::Draw job{{out.mutable_data_ptr(), format_of(out.scalar_type())},
                      static_cast<size_t>(out.numel()),
                      {}};
    for (size_t i = 0; i < parameters.size(); ++i) {
      job.parameters[i] = {const_cast<void*>(parameters[i].const_data_ptr()),
                           format_of(parameters[i].scalar_type())};
    }
    kernels::draw(where, call, sampler, job);
  }
};

static_assert(std::is_trivially_copyable_v<DrawRequest>);

}  // namespace falkor::ops
