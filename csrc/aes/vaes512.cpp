// VAES on AVX-512 registers: four blocks an instruction.
#ifdef __x86_64__
#include <immintrin.h>

#define FALKOR_ISA __attribute__((target("aes,vaes,avx512f,avx512bw")))
#include "aes/x86.h"

namespace falkor::aes {
namespace {

struct Vaes512Instructions {
  using Vector = uint64_t __attribute__((vector_size(64)));
  using Register = __m512i;

  FALKOR_ISA static Register broadcast(__m128i block) {
    return _mm512_maskz_broadcast_i32x4(0xffff, block);
  }
  FALKOR_ISA static Register shuffle(Register a, Register b) { return _mm512_shuffle_epi8(a, b); }
  FALKOR_ISA static Register aesenc(Register a, Register b) { return _mm512_aesenc_epi128(a, b); }
  FALKOR_ISA static Register aesenclast(Register a, Register b) {
    return _mm512_aesenclast_epi128(a, b);
  }
};

bool runs_here() { return cpu_has_vaes() && __builtin_cpu_supports("avx512bw"); }

}  // namespace

const Backend kVaes512 = make_backend<X86<Vaes512Instructions>>("vaes512", runs_here, 512);

}  // namespace falkor::aes
#endif
