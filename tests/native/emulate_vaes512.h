// Included ahead of vaes512.cpp, this runs that file on any CPU with AES-NI: each of its 512-bit
// instructions becomes four of 128 bits.
#pragma once

#include <cpuid.h>
#include <immintrin.h>

#include "aes/backend.h"

struct FourLanes {
  __m128i lane[4];
};

#define EACH_LANE(operation)                                                           \
  [](__m512i a, __m512i b) __attribute__((target("aes,ssse3"))) {                      \
    auto left = falkor::bit_cast<FourLanes>(a);                                        \
    const auto right = falkor::bit_cast<FourLanes>(b);                                 \
    for (int i = 0; i < 4; ++i) left.lane[i] = operation(left.lane[i], right.lane[i]); \
    return falkor::bit_cast<__m512i>(left);                                            \
  }

#define _mm512_shuffle_epi8 EACH_LANE(_mm_shuffle_epi8)
#define _mm512_aesenc_epi128 EACH_LANE(_mm_aesenc_si128)
#define _mm512_aesenclast_epi128 EACH_LANE(_mm_aesenclast_si128)
#define _mm512_maskz_broadcast_i32x4(all, x) falkor::bit_cast<__m512i>(FourLanes{{x, x, x, x}})

#define target(features) target("aes,ssse3")
#define __builtin_cpu_supports(feature) __builtin_cpu_supports("aes")
#undef bit_VAES
#define bit_VAES 1
#define __get_cpuid_count(leaf, subleaf, a, b, c, d) (*(a) = *(b) = *(c) = *(d) = 1)
