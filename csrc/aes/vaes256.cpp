// VAES on AVX2 registers: two blocks an instruction.
#ifdef __x86_64__
#include <immintrin.h>

#define FALKOR_ISA __attribute__((target("aes,vaes,avx2")))
#include "aes/x86.h"

namespace falkor::aes {
namespace {

struct Vaes256Instructions {
  using Vector = uint64_t __attribute__((vector_size(32)));
  using Register = __m256i;

  FALKOR_ISA static Register broadcast(__m128i block) { return _mm256_broadcastsi128_si256(block); }
  FALKOR_ISA static Register shuffle(Register a, Register b) { return _mm256_shuffle_epi8(a, b); }
  FALKOR_ISA static Register aesenc(Register a, Register b) { return _mm256_aesenc_epi128(a, b); }
  FALKOR_ISA static Register aesenclast(Register a, Register b) {
    return _mm256_aesenclast_epi128(a, b);
  }
};

bool runs_here() { return cpu_has_vaes() && __builtin_cpu_supports("avx2"); }

}  // namespace

const Backend kVaes256 = make_backend<X86<Vaes256Instructions>>("vaes256", runs_here, 256);

}  // namespace falkor::aes
#endif
