#include "kernels/mpc/wide_ring.h"

#include "kernels/parallel.h"

namespace falkor::kernels {
namespace {

constexpr size_t kTile = 256;                // of a sum, which stays in L1 from term to term
constexpr size_t kWorkPerThread = 1U << 16;  // in elements

void add_term(const WideTerm& term, size_t begin, Wide* __restrict sum, size_t n) {
  const Wide coefficient = term.coefficient;
  const auto add = [&](const auto& element) {
    if (coefficient == 1) {
      for (size_t i = 0; i < n; ++i) sum[i] += element(begin + i);
    } else if (coefficient + 1 == 0) {
      for (size_t i = 0; i < n; ++i) sum[i] -= element(begin + i);
    } else {
      for (size_t i = 0; i < n; ++i) sum[i] += coefficient * element(begin + i);
    }
  };
  const WideFactor a = term.factors[0], b = term.factors[1];
  if (term.degree == 1) add([&](size_t i) { return a.data[i * a.stride]; });
  if (term.degree == 2) add([&](size_t i) { return a.data[i * a.stride] * b.data[i * b.stride]; });
}

// Winograd's inner product takes one multiplication for each pair of terms:
// a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1, and the last two are of one vector alone.
Wide crossed_pairs(const Wide* a, const Wide* b, size_t n) {
  Wide sum = n % 2 == 0 ? 0 : a[n - 1] * b[n - 1];
  for (size_t k = 0; k + 1 < n; k += 2) sum += (a[k] + b[k + 1]) * (a[k + 1] + b[k]);
  return sum;
}

Wide own_pairs(const Wide* a, size_t n) {
  Wide sum = 0;
  for (size_t k = 0; k + 1 < n; k += 2) sum += a[k] * a[k + 1];
  return sum;
}

// Transposes a square of 64 x 64 bits in each lane.
template <class Lanes>
FALKOR_INLINE void transpose_bits(Lanes (&rows)[64]) {
  uint64_t mask = 0xffffffff;
  FALKOR_UNROLL
  for (int half = 32; half > 0; half /= 2) {
    for (int block = 0; block < 64; block += 2 * half) {
      for (int i = block; i < block + half; ++i) {
        const Lanes swapped = ((rows[i] >> half) ^ rows[i + half]) & mask;
        rows[i] ^= swapped << half;
        rows[i + half] ^= swapped;
      }
    }
    mask ^= mask << (half / 2);
  }
}

}  // namespace

void sum_terms(Cpu cpu, const std::vector<WideTerm>& terms, Wide* out, size_t n) {
  const aes::Backend& backend = aes::backend();
  Wide constant = 0;
  for (const WideTerm& term : terms) constant += term.degree == 0 ? term.coefficient : 0;
  cpu = at_most(cpu, n * terms.size() / kWorkPerThread);
  for_each_tile(cpu, n, kTile, [&](size_t begin, size_t end) {
    vectorised(backend, [&] {
      for (size_t i = begin; i < end; ++i) out[i] = constant;
      for (const WideTerm& term : terms) add_term(term, begin, out + begin, end - begin);
    });
  });
}

void shift_right(Cpu cpu, const Wide* in, int bits, Wide* out, size_t n) {
  const aes::Backend& backend = aes::backend();
  for_each_tile(at_most(cpu, n / kWorkPerThread), n, kTileWords, [&](size_t begin, size_t end) {
    vectorised(backend, [in, bits, out, begin, end] {
      for (size_t i = begin; i < end; ++i) out[i] = in[i] >> bits;
    });
  });
}

void multiply_matrices(Cpu cpu, const WideProduct& job) {
  const aes::Backend& backend = aes::backend();
  const size_t inner = job.inner, columns = job.columns;
  std::vector<__uint128_t> transposed(columns * inner), column_pairs(columns);
  for (size_t j = 0; j < columns; ++j) {
    for (size_t k = 0; k < inner; ++k) transposed[(j * inner) + k] = job.right[(k * columns) + j];
    column_pairs[j] = own_pairs(transposed.data() + (j * inner), inner);
  }
  parallel_for(at_most(cpu, job.rows * inner * columns / kWorkPerThread), job.rows, [&](size_t i) {
    vectorised(backend, [&] {
      const Wide* row = job.left + (i * inner);
      const Wide row_pairs = own_pairs(row, inner);
      for (size_t j = 0; j < columns; ++j) {
        job.out[(i * columns) + j] = crossed_pairs(row, transposed.data() + (j * inner), inner) -
                                     row_pairs - column_pairs[j];
      }
    });
  });
}

void split_into_planes(Cpu cpu, const BitPlanes& job) {
  constexpr size_t kLanes = 4;
  using Lanes = uint64_t __attribute__((vector_size(8 * kLanes)));
  const aes::Backend& backend = aes::backend();
  const size_t words = ceil_div(job.n, 64);
  cpu = at_most(cpu, job.n / kWorkPerThread);
  for_each_tile(cpu, job.n, 64 * kLanes, [&](size_t begin, size_t end) {
    vectorised(backend, [&] {
      for (int done = 0; done < job.count; done += 64) {
        Lanes rows[64] = {};
        for (size_t i = 0; i < end - begin; ++i) {
          rows[i % 64][i / 64] = static_cast<uint64_t>(job.in[begin + i] >> (job.first + done));
        }
        transpose_bits(rows);
        for (int plane = done; plane < std::min(job.count, done + 64); ++plane) {
          uint64_t* out = job.planes + (plane * words) + (begin / 64);
          for (size_t lane = 0; lane < ceil_div(end - begin, 64); ++lane) {
            out[lane] = rows[plane - done][lane];
          }
        }
      }
    });
  });
}

void widen_plane(const uint64_t* plane, Wide* out, size_t n) {
  for (size_t i = 0; i < n; ++i) out[i] = (plane[i / 64] >> (i % 64)) & 1;
}

}  // namespace falkor::kernels
