// Gives the schemas in falkor_torch/ops their CUDA kernels.
#include "ops/cuda_scope.h"
#include "ops/masks.h"
#include "ops/payload.h"

namespace falkor::ops {

TORCH_LIBRARY_IMPL(falkor, CUDA, library) {
  register_masks<CudaScope>(library);
  register_payload<CudaScope>(library);
}

}  // namespace falkor::ops
