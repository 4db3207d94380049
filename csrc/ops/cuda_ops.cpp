// Gives the schemas in falkor_torch/ops their CUDA kernels.
#include "ops/cipher.h"
#include "ops/cuda_scope.h"
#include "ops/draw_request.h"
#include "ops/masks.h"
#include "ops/payload.h"

namespace falkor::ops {
namespace {

void draw(const at::Tensor& out, const at::Tensor& request, at::TensorList parameters) {
  const CudaScope scope(out.device());
  CudaScope::refuse_graph_capture();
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
