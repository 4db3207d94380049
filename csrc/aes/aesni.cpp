// AES-NI: one block an instruction.
#ifdef __x86_64__
#include <immintrin.h>

#define FALKOR_ISA __attribute__((target("aes,ssse3")))
#include "aes/x86.h"

namespace falkor::aes {
namespace {

struct AesNiInstructions {
  using Vector = uint64_t __attribute__((vector_size(16)));
  using Register = __m128i;

  FALKOR_ISA static Register broadcast(__m128i block) { return block; }
  FALKOR_ISA static Register shuffle(Register a, Register b) { return _mm_shuffle_epi8(a, b); }
  FALKOR_ISA static Register aesenc(Register a, Register b) { return _mm_aesenc_si128(a, b); }
  FALKOR_ISA static Register aesenclast(Register a, Register b) {
    return _mm_aesenclast_si128(a, b);
  }
};

bool runs_here() { return __builtin_cpu_supports("aes") && __builtin_cpu_supports("ssse3"); }

}  // namespace

const Backend kAesNi = make_backend<X86<AesNiInstructions>>("aesni", runs_here, 128);

}  // namespace falkor::aes
#endif
