#pragma once

#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "kernels/device.h"

namespace falkor::ops {

// Makes a GPU current, and runs on torch's current stream for it.
class CudaScope {
 public:
  explicit CudaScope(c10::Device device) : guard_(device) {}

  [[nodiscard]] kernels::Gpu where() const {
    return {c10::cuda::getCurrentCUDAStream(guard_.current_device().index()).stream()};
  }

  // For kernels whose key is among their arguments.
  static void refuse_graph_capture() {
    TORCH_CHECK(
        c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::None,
        "falkor_torch's generators and aes_ctr cannot be captured in a CUDA graph, as every "
        "replay would repeat the keystream; call them outside it, on tensors that it uses");
  }

 private:
  c10::cuda::CUDAGuard guard_;
};

}  // namespace falkor::ops
