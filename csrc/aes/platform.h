// What every native file may assume about the compiler and the machine.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "ring words are little-endian in memory");

#define FALKOR_INLINE inline __attribute__((always_inline))

// Marks logic that is written once for the CPU and the GPU.
#ifdef __CUDACC__
#define FALKOR_SHARED __host__ __device__ __forceinline__
#define FALKOR_UNROLL _Pragma("unroll")
#define FALKOR_ROLLED _Pragma("unroll 1")
#define FALKOR_EACH_LANE FALKOR_UNROLL
#else
#define FALKOR_SHARED FALKOR_INLINE
#define FALKOR_UNROLL _Pragma("GCC unroll 64")
#define FALKOR_ROLLED _Pragma("GCC unroll 1")
#define FALKOR_EACH_LANE FALKOR_ROLLED  // so that the loop itself becomes one vector step
#endif

namespace falkor {

template <class T>
FALKOR_SHARED T load(const void* unaligned) {
  T value;
  memcpy(&value, unaligned, sizeof value);
  return value;
}

template <class T>
FALKOR_SHARED void store(void* unaligned, const T& value) {
  memcpy(unaligned, &value, sizeof value);
}

template <class To, class From>
FALKOR_SHARED To bit_cast(const From& value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

FALKOR_SHARED constexpr uint64_t ceil_div(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

template <class T>
FALKOR_SHARED constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FALKOR_SHARED constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

// Zeroes a secret that is about to go out of scope, which a plain memset need not do.
template <class T>
void wipe(T& secret) {
  memset(static_cast<void*>(&secret), 0, sizeof secret);
  asm volatile("" : : "r"(&secret) : "memory");
}

}  // namespace falkor
