// A tensor keeps its shape when its storage is resized, and torch leaves the check to each kernel.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

namespace falkor::ops {

constexpr const char* kFreed =
    "a tensor's storage has been freed or is too small for its shape, as FSDP leaves it; gather or "
    "allocate the tensor first";

// Sparse, nested and meta tensors have no such memory to lose.
inline bool is_freed(const c10::TensorImpl& tensor) {
  if (!tensor.has_storage() || tensor.is_meta() || tensor.is_nested() || tensor.numel() == 0) {
    return false;
  }
  const size_t needed =
      tensor.is_contiguous()
          ? (tensor.storage_offset() + tensor.numel()) * tensor.itemsize()
          : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                             tensor.storage_offset());
  return tensor.storage().nbytes() < needed || tensor.storage().data() == nullptr;
}

inline bool is_freed(const at::Tensor& tensor) { return is_freed(*tensor.unsafeGetTensorImpl()); }

inline void check_storage(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(!is_freed(tensor), kFreed);
}

}  // namespace falkor::ops
