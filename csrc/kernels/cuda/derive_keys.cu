#include "kernels/cuda/launch.cuh"
#include "kernels/masking/pbkdf2.h"

namespace falkor::kernels {
namespace {

__global__ void derive_rows(const DeriveKeys job) {
  for (size_t row = cuda::first_item(); row < job.count; row += cuda::item_stride()) {
    pbkdf2::Rows<uint32_t>(job, row).derive();
  }
}

}  // namespace

void derive_keys(Gpu gpu, const DeriveKeys& job) {
  cuda::launch(gpu, cuda::strided_grid(job.count), derive_rows, job);
}

}  // namespace falkor::kernels
