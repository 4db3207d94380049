#include "kernels/cuda/mask_sum_narrow.cuh"
#include "kernels/cuda/mask_sum_wide.cuh"

namespace falkor::kernels {
namespace cuda {
namespace {

void clear(Gpu gpu, Span<uint64_t> words) {
  check(cudaMemsetAsync(words.data, 0, words.size * sizeof(uint64_t), gpu.stream));
}

template <int kTables, int kRows = kMaxRows>
void launch_planned(Gpu gpu, const Plan& plan, const MaskSumTask& task) {
  if constexpr (kRows == 0) {
    launch(gpu, {plan.blocks, kBlockThreads, aes::Tables<kTables>::kBytes},
           mask_sum_narrow<kTables>, task);
  } else if (plan.rows == kRows) {
    launch(gpu, {plan.blocks, kBlockThreads, kWideSharedBytes<kTables, kRows>},
           mask_sum_wide<kTables, kRows>, task);
  } else {
    launch_planned<kTables, kRows / 2>(gpu, plan, task);
  }
}

}  // namespace

void run_plan(Gpu gpu, const MaskSum& job, const Plan& plan) {
  const bool fresh = job.write != Write::kAddToOutput;
  if (fresh && !plan.single_writer) clear(gpu, job.out);
  const MaskSumTask task{reinterpret_cast<const uint4*>(job.streams.keys),
                         reinterpret_cast<const uint4*>(job.streams.ivs),
                         static_cast<uint32_t>(job.streams.count),
                         job.offset / 2,
                         aes_blocks(job),
                         plan.split,
                         job.out.data,
                         job.out.size,
                         static_cast<uint32_t>(job.offset % 2),
                         job.write == Write::kNegatedSum,
                         fresh && plan.single_writer};
  if (plan.tables == 2) {
    launch_planned<2>(gpu, plan, task);
  } else {
    launch_planned<1>(gpu, plan, task);
  }
}

}  // namespace cuda

void mask_sum(Gpu gpu, const MaskSum& job) {
  if (job.out.size == 0) return;
  if (job.streams.count == 0) {
    if (job.write != Write::kAddToOutput) cuda::clear(gpu, job.out);
    return;
  }
  const cuda::Card card{cuda::device_attribute(cudaDevAttrMultiProcessorCount),
                        cuda::device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
  cuda::run_plan(gpu, job, cuda::plan_mask_sum(card, job.streams.count, cuda::aes_blocks(job)));
}

}  // namespace falkor::kernels
