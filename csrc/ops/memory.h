// Large CPU outputs. Getting their pages from the system can take longer than the AES that fills
// them.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <atomic>
#include <memory>

namespace falkor::ops {

constexpr size_t kHugePage = size_t{2} << 20;

// Applies to the huge pages that lie wholly inside the range.
inline void advise(void* data, size_t bytes, int advice) {
  if (bytes < 2 * kHugePage) return;
  const size_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  madvise(static_cast<char*>(data) + skipped, (bytes - skipped) / kHugePage * kHugePage, advice);
}

// For a contiguous tensor that has not been written yet.
inline at::Tensor with_huge_pages(at::Tensor fresh) {
  if (fresh.is_cpu()) advise(fresh.mutable_data_ptr(), fresh.nbytes(), MADV_HUGEPAGE);
  return fresh;
}

// Round after round asks for vectors of one size, and the system would zero each anew. So the last
// one that was freed waits for the next request. The system takes it back if memory runs short.
class RecycledVector {
 public:
  static constexpr size_t kSmallestBytes = size_t{32} << 20;  // below this, malloc does the same

  static at::Tensor take(int64_t n) {
    TORCH_CHECK_VALUE(n <= INT64_MAX / 8, "no memory holds ", n, " words");
    const size_t bytes = n * sizeof(int64_t);
    std::unique_ptr<RecycledVector> vector(spare_.exchange(nullptr));
    if (vector == nullptr || vector->bytes_ != bytes) {
      vector.reset();  // first, so that the two never add up
      vector = std::make_unique<RecycledVector>(bytes);
    }
    void* data = vector->memory_.get();
    return at::for_blob(data, {n})
        .context(vector.release(), give_back)
        .options(at::device(at::kCPU).dtype(at::kLong))
        .allocator(c10::GetCPUAllocator())
        .resizeable_storage()
        .make_tensor();
  }

  explicit RecycledVector(size_t bytes)
      : memory_(c10::GetCPUAllocator()->allocate(bytes)), bytes_(bytes) {
    advise(memory_.get(), bytes, MADV_HUGEPAGE);
  }

 private:
  static void give_back(void* context) {
    auto* vector = static_cast<RecycledVector*>(context);
    advise(vector->memory_.get(), vector->bytes_, MADV_FREE);
    delete spare_.exchange(vector);
  }

  static inline std::atomic<RecycledVector*> spare_{nullptr};
  c10::DataPtr memory_;
  size_t bytes_;
};

inline at::Tensor empty_words(size_t count, c10::Device device) {
  const auto n = static_cast<int64_t>(count);
  if (device.is_cpu() && count >= RecycledVector::kSmallestBytes / sizeof(int64_t)) {
    return RecycledVector::take(n);
  }
  return with_huge_pages(at::empty({n}, at::device(device).dtype(at::kLong)));
}

}  // namespace falkor::ops
