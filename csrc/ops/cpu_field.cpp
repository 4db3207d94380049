// Gives the schemas in falkor_torch/ops/field.py their CPU kernels.
#include <torch/library.h>

#include "kernels/mpc/prime_field.h"
#include "ops/cpu_scope.h"
#include "ops/tensors.h"

namespace falkor::ops {
namespace {

field::Modulus field_modulus(int64_t prime) {
  TORCH_CHECK_VALUE(prime > 1 && prime >> 62 == 0 && static_cast<uint32_t>(prime) == 1,
                    "a field's prime must be below 2^62 and 1 mod 2^32, unlike ", prime);
  return {static_cast<uint64_t>(prime)};
}

template <class Word>
field::Matrix<Word> matrix(const at::Tensor& tensor, kernels::Span<Word> words, int64_t rows,
                           int64_t columns) {
  TORCH_CHECK_VALUE(tensor.sizes() == at::IntArrayRef({rows, columns}),
                    "a matrix must have shape [", rows, ", ", columns, "], not ", tensor.sizes());
  return {words.data, static_cast<size_t>(rows), static_cast<size_t>(columns)};
}

void lagrange(int64_t prime, const at::Tensor& known, const at::Tensor& wanted,
              const at::Tensor& weights) {
  field::lagrange(field_modulus(prime), read_words(known), read_words(wanted),
                  matrix(weights, write_words(weights), wanted.numel(), known.numel()));
}

void combine(int64_t prime, const at::Tensor& weights, const at::Tensor& values,
             const at::Tensor& out) {
  const int64_t rows = weights.size(0);
  const int64_t terms = values.size(0);
  const int64_t columns = values.size(-1);
  field::combine(CpuScope::where(), field_modulus(prime),
                 matrix(weights, read_words(weights), rows, terms),
                 matrix(values, read_words(values), terms, columns),
                 matrix(out, write_words(out), rows, columns));
}

}  // namespace

TORCH_LIBRARY_IMPL(falkor, CPU, library) {
  library.impl("field_lagrange", lagrange);
  library.impl("field_combine", combine);
}

}  // namespace falkor::ops
