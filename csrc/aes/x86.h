// What the x86 back ends share: they differ only in the width of four instructions.
#pragma once

#include <cpuid.h>
#include <immintrin.h>

#include "aes/entry_points.h"

namespace falkor::aes {

// Older compilers' __builtin_cpu_supports does not know this feature.
inline bool cpu_has_vaes() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_VAES) != 0 &&
         __builtin_cpu_supports("aes");
}

template <class Instructions>
struct X86 {
  using Vector = typename Instructions::Vector;
  using Register = typename Instructions::Register;
  static constexpr size_t kInFlight = 8;

  FALKOR_ISA static Vector broadcast(Block block) {
    return Vector(Instructions::broadcast(__m128i(block)));
  }
  FALKOR_ISA static Vector shuffle(Vector bytes, Vector order) {
    return Vector(Instructions::shuffle(Register(bytes), Register(order)));
  }
  FALKOR_ISA static Vector round_key(Vector key) { return key; }
  FALKOR_ISA static Vector first(Vector blocks, Vector key) { return blocks ^ key; }
  FALKOR_ISA static Vector round(Vector state, Vector /*before*/, Vector after) {
    return Vector(Instructions::aesenc(Register(state), Register(after)));
  }
  FALKOR_ISA static Vector last(Vector state, Vector /*before*/, Vector after) {
    return Vector(Instructions::aesenclast(Register(state), Register(after)));
  }
};

}  // namespace falkor::aes
