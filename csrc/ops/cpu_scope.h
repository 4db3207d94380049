#pragma once

#include <ATen/Parallel.h>
#include <c10/core/Device.h>

#include "kernels/device.h"
#include "ops/fork.h"

namespace falkor::ops {

// Follows torch.set_num_threads, except in a forked child: there OpenMP would wait for threads that
// stayed with the parent.
struct CpuScope {
  explicit CpuScope(c10::Device /*cpu*/) {}

  static void refuse_graph_capture() {}

  [[nodiscard]] static kernels::Cpu where() {
    return {fork_depth() == 0 ? at::get_num_threads() : 1};
  }
};

}  // namespace falkor::ops
