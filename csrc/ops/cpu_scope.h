#pragma once

#include <ATen/Parallel.h>
#include <c10/core/Device.h>

#include "kernels/device.h"

namespace falkor::ops {

// Follows torch.set_num_threads.
struct CpuScope {
  explicit CpuScope(c10::Device /*cpu*/) {}

  [[nodiscard]] static kernels::Cpu where() { return {at::get_num_threads()}; }
};

}  // namespace falkor::ops
