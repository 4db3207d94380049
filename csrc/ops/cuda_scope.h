#pragma once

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

 private:
  c10::cuda::CUDAGuard guard_;
};

}  // namespace falkor::ops
