// Checks tensors and turns them into what the kernels take. No error shows a tensor's contents.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/view_as_real.h>

#include "aes/backend.h"
#include "kernels/device.h"
#include "kernels/numbers.h"
#include "ops/storage.h"

namespace falkor::ops {

inline at::Tensor as_real(const at::Tensor& tensor) {
  check_storage(tensor);
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

inline bool is_plain_float(at::ScalarType type) {
  return type == at::kDouble || type == at::kFloat || type == at::kHalf || type == at::kBFloat16;
}

// For a plain float, an integer or a bool.
inline kernels::Format format_of(at::ScalarType type) {
  switch (type) {
    case at::kDouble: return kernels::Format::kFloat64;
    case at::kFloat: return kernels::Format::kFloat32;
    case at::kHalf: return kernels::Format::kFloat16;
    case at::kBFloat16: return kernels::Format::kBFloat16;
    case at::kLong: return kernels::Format::kInt64;
    case at::kUInt64: return kernels::Format::kUInt64;
    case at::kInt:
    case at::kUInt32: return kernels::Format::kInt32;
    case at::kShort:
    case at::kUInt16: return kernels::Format::kInt16;
    default: return kernels::Format::kInt8;
  }
}

constexpr int64_t kAnyWidth = -1;

// A uint8 matrix, contiguous and aligned for a GPU's 16-byte loads.
inline at::Tensor byte_rows(const char* name, const at::Tensor& rows, int64_t width) {
  TORCH_CHECK_VALUE(rows.scalar_type() == at::kByte, name, " must have dtype uint8, not ",
                    c10::getDtypeNames(rows.scalar_type()).first);
  TORCH_CHECK_VALUE(rows.dim() == 2 && (width == kAnyWidth || rows.size(1) == width), name,
                    " must have shape [clients, ",
                    width == kAnyWidth ? "bytes" : std::to_string(width), "], not ", rows.sizes());
  check_storage(rows);
  const at::Tensor dense = rows.contiguous();
  const bool aligned = reinterpret_cast<uintptr_t>(dense.const_data_ptr()) % aes::kBlockBytes == 0;
  return aligned ? dense : dense.clone();
}

inline void check_paired(const char* names, const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK_VALUE(a.device() == b.device(), names, " must be on one device, not on ", a.device(),
                    " and ", b.device());
  TORCH_CHECK_VALUE(a.size(0) == b.size(0), names, " must have the same number of rows, not ",
                    a.size(0), " and ", b.size(0));
}

class StreamTensors {
 public:
  StreamTensors(const at::Tensor& keys, const at::Tensor& ivs)
      : keys_(byte_rows("keys", keys, aes::kKeyBytes)),
        ivs_(byte_rows("ivs", ivs, aes::kBlockBytes)) {
    check_paired("keys and ivs", keys, ivs);
    TORCH_CHECK_VALUE(keys.size(0) <= INT32_MAX, "at most 2^31 - 1 keys fit in one call, not ",
                      keys.size(0), "; add up the results of several");
  }

  [[nodiscard]] aes::Streams streams() const {
    return {keys_.const_data_ptr<uint8_t>(), ivs_.const_data_ptr<uint8_t>(),
            static_cast<size_t>(keys_.size(0))};
  }

 private:
  at::Tensor keys_;
  at::Tensor ivs_;
};

inline kernels::Span<const uint64_t> read_words(const at::Tensor& words) {
  TORCH_CHECK_VALUE(words.scalar_type() == at::kLong && words.is_contiguous(),
                    "ring words must be a contiguous int64 tensor");
  check_storage(words);
  return {static_cast<const uint64_t*>(words.const_data_ptr()), static_cast<size_t>(words.numel())};
}

inline kernels::Span<uint64_t> write_words(const at::Tensor& words) {
  const size_t size = read_words(words).size;
  return {static_cast<uint64_t*>(words.mutable_data_ptr()), size};
}

}  // namespace falkor::ops
