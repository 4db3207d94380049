#include "kernels/masking/derive_keys.h"

#include "kernels/masking/pbkdf2.h"
#include "kernels/parallel.h"

namespace falkor::kernels {

// Eight rows at a time keep pace with the SHA instructions, and need no file per CPU.
void derive_keys(Cpu cpu, const DeriveKeys& job) {
  using Lanes = uint32_t __attribute__((vector_size(32)));
  using Rows = pbkdf2::Rows<Lanes>;
  constexpr size_t kRowsPerTask = 256;
  const aes::Backend& backend = aes::backend();
  for_each_tile(cpu, job.count, kRowsPerTask, [&](size_t begin, size_t end) {
    vectorised(backend, [&] {
      for (size_t row = begin; row < end; row += Rows::kLanes) Rows(job, row).derive();
    });
  });
}

}  // namespace falkor::kernels
