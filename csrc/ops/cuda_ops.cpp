// Gives the schemas in falkor_torch/ops their CUDA kernels.
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include "ops/cipher.h"
#include "ops/cuda_scope.h"
#include "ops/draw_request.h"
#include "ops/masks.h"
#include "ops/payload.h"

namespace falkor::ops {
namespace {

void draw(const at::Tensor& out, const at::Tensor& request, at::TensorList parameters) {
  const CudaScope scope(out.device());
  TORCH_CHECK(c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::None,
              "a falkor_torch generator cannot be captured in a CUDA graph, as every replay would "
              "repeat its numbers; draw them outside the graph, into a tensor that it reads");
  DrawRequest::of(request).run(scope.where(), out, parameters);
}

}  // namespace

TORCH_LIBRARY_IMPL(falkor, CUDA, library) {
  library.impl("draw", draw);
  register_ciphers<CudaScope>(library);
  register_masks<CudaScope>(library);
  register_payload<CudaScope>(library);
}

}  // namespace falkor::ops
