// Gives the schemas in falkor_torch/ops/wide.py and noise.py their kernels. A wide tensor is int64
// with a last dimension of 2.
#include <torch/library.h>

#include "kernels/mpc/wide_ring.h"
#include "kernels/random/discrete_gaussian.h"
#include "ops/cpu_scope.h"
#include "ops/memory.h"
#include "ops/tensors.h"

namespace falkor::ops {
namespace {

using kernels::Wide;

size_t wide_size(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.dim() > 0 && tensor.size(-1) == 2,
                    "a wide tensor's last dimension must be 2");
  return read_words(tensor).size / 2;
}

const Wide* read_wide(const at::Tensor& tensor) {
  return reinterpret_cast<const Wide*>(read_words(tensor).data);
}

Wide* write_wide(const at::Tensor& tensor) {
  return reinterpret_cast<Wide*>(write_words(tensor).data);
}

// Each term is three integers: the two words of its coefficient, and how many factors it takes.
void wide_sum(at::TensorList factors, at::IntArrayRef terms, const at::Tensor& out) {
  const size_t n = wide_size(out);
  std::vector<kernels::WideTerm> parsed;
  size_t used = 0;
  TORCH_CHECK_VALUE(terms.size() % 3 == 0, "each term has three integers");
  for (size_t i = 0; i < terms.size(); i += 3) {
    kernels::WideTerm term{load<__uint128_t>(&terms[i]), static_cast<size_t>(terms[i + 2]), {}};
    TORCH_CHECK_VALUE(term.degree <= 2 && used + term.degree <= factors.size(),
                      "a term takes up to two of the factors");
    for (size_t k = 0; k < term.degree; ++k) {
      const at::Tensor& factor = factors[used++];
      const size_t size = wide_size(factor);
      TORCH_CHECK_VALUE(size == n || size == 1, "a factor has 1 or ", n, " elements, not ", size);
      term.factors[k] = {read_wide(factor), size == n ? 1U : 0U};
    }
    parsed.push_back(term);
  }
  kernels::sum_terms(CpuScope::where(), parsed, write_wide(out), n);
}

at::Tensor wide_shift(const at::Tensor& in, int64_t bits) {
  TORCH_CHECK_VALUE(bits >= 0 && bits < 128, "a shift is from 0 to 127 bits, not ", bits);
  const size_t n = wide_size(in);
  at::Tensor out = at::empty(in.sizes(), in.options());
  kernels::shift_right(CpuScope::where(), read_wide(in), static_cast<int>(bits), write_wide(out),
                       n);
  return out;
}

at::Tensor wide_matmul(const at::Tensor& left, const at::Tensor& right) {
  wide_size(left);
  wide_size(right);
  TORCH_CHECK_VALUE(left.dim() == 3 && right.dim() == 3 && left.size(1) == right.size(0),
                    "cannot multiply wide matrices of shapes ", left.sizes(), " and ",
                    right.sizes());
  at::Tensor out = at::empty({left.size(0), right.size(1), 2}, left.options());
  kernels::multiply_matrices(
      CpuScope::where(),
      {read_wide(left), read_wide(right), write_wide(out), static_cast<size_t>(left.size(0)),
       static_cast<size_t>(left.size(1)), static_cast<size_t>(right.size(1))});
  return out;
}

at::Tensor wide_planes(const at::Tensor& in, int64_t first, int64_t end) {
  TORCH_CHECK_VALUE(first >= 0 && first <= end && end <= 128, "bits are from 0 to 127");
  const size_t n = wide_size(in);
  at::Tensor planes = at::empty({end - first, static_cast<int64_t>(ceil_div(n, 64))}, in.options());
  kernels::split_into_planes(
      CpuScope::where(), {read_wide(in), n, static_cast<int>(first), static_cast<int>(end - first),
                          write_words(planes).data});
  return planes;
}

at::Tensor wide_bits(const at::Tensor& plane, int64_t n) {
  const auto words = read_words(plane);
  TORCH_CHECK_VALUE(n >= 0 && ceil_div(n, 64) == words.size, "a plane has 64 bits a word");
  at::Tensor out = at::empty({n, 2}, plane.options());
  kernels::widen_plane(words.data, write_wide(out), n);
  return out;
}

at::Tensor discrete_gaussian(const at::Tensor& key, int64_t sigma, int64_t n, int64_t position) {
  const at::Tensor rows = byte_rows("key", key, aes::kKeyBytes);
  TORCH_CHECK_VALUE(rows.size(0) == 1 && n >= 0 && position >= 0,
                    "there must be one key, and n and position must be 0 or more");
  TORCH_CHECK_VALUE(sigma >= 1 && static_cast<uint64_t>(sigma) <= kernels::kMaxNoiseDeviation,
                    "sigma must be from 1 to 2^58, not ", sigma);
  at::Tensor noise = empty_words(n, key.device());
  kernels::DiscreteGaussian job{{rows.const_data_ptr<uint8_t>(), aes::kKeyBytes},
                                static_cast<uint64_t>(sigma),
                                static_cast<uint64_t>(position),
                                write_words(noise)};
  kernels::discrete_gaussian(CpuScope::where(), job);
  wipe(job.keys);
  return noise;
}

}  // namespace

TORCH_LIBRARY_IMPL(falkor, CPU, library) {
  library.impl("wide_sum", wide_sum);
  library.impl("wide_shift", wide_shift);
  library.impl("wide_matmul", wide_matmul);
  library.impl("wide_planes", wide_planes);
  library.impl("wide_bits", wide_bits);
  library.impl("discrete_gaussian", discrete_gaussian);
}

}  // namespace falkor::ops
