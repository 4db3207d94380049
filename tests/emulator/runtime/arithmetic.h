// The PTX instructions that are too long to write out at each use.
#pragma once

#include <cstdint>

namespace emulator {

[[gnu::always_inline]] inline float as_f32(uint32_t bits) {
  return __builtin_bit_cast(float, bits);
}

[[gnu::always_inline]] inline double as_f64(uint64_t bits) {
  return __builtin_bit_cast(double, bits);
}

[[gnu::always_inline]] inline uint32_t bits_of(float value) {
  return __builtin_bit_cast(uint32_t, value);
}

[[gnu::always_inline]] inline uint64_t bits_of(double value) {
  return __builtin_bit_cast(uint64_t, value);
}

// A NaN becomes the least value, as on a GPU.
inline int64_t saturated(double whole) {
  if (whole >= 0x1p63) return INT64_MAX;
  return whole > -0x1p63 ? static_cast<int64_t>(whole) : INT64_MIN;
}

[[gnu::always_inline]] inline uint64_t joined(uint32_t low, uint32_t high) {
  return uint64_t{high} << 32 | low;
}

// The selector's top bit asks for the byte's sign in place of the byte.
[[gnu::always_inline]] inline uint32_t selected_byte(uint64_t bytes, uint32_t selector) {
  const uint32_t byte = bytes >> (8 * (selector & 7)) & 0xff;
  return (selector & 8) != 0 ? (byte >> 7) * 0xff : byte;
}

[[gnu::always_inline]] inline uint32_t permute_bytes(uint32_t low, uint32_t high,
                                                     uint32_t selectors) {
  const uint64_t bytes = joined(low, high);
  return selected_byte(bytes, selectors) | selected_byte(bytes, selectors >> 4) << 8 |
         selected_byte(bytes, selectors >> 8) << 16 | selected_byte(bytes, selectors >> 12) << 24;
}

[[gnu::always_inline]] inline uint32_t add_byte_products(uint32_t a, uint32_t b, uint32_t sum) {
  return sum + ((a & 0xff) * (b & 0xff)) + ((a >> 8 & 0xff) * (b >> 8 & 0xff)) +
         ((a >> 16 & 0xff) * (b >> 16 & 0xff)) + ((a >> 24) * (b >> 24));
}

[[gnu::always_inline]] inline uint32_t funnel_left(uint32_t low, uint32_t high, uint32_t count) {
  return joined(low, high) << (count % 32) >> 32;
}

[[gnu::always_inline]] inline uint32_t funnel_right(uint32_t low, uint32_t high, uint32_t count) {
  return joined(low, high) >> (count % 32);
}

inline uint64_t low_bits(uint8_t count) {
  return count < 64 ? (uint64_t{1} << count) - 1 : UINT64_MAX;
}

inline uint64_t extract_bits(uint64_t value, uint8_t first, uint8_t count) {
  return first < 64 ? value >> first & low_bits(count) : 0;
}

inline uint64_t insert_bits(uint64_t field, uint64_t value, uint8_t first, uint8_t count) {
  if (first >= 64) return value;
  const uint64_t mask = low_bits(count) << first;
  return (value & ~mask) | (field << first & mask);
}

}  // namespace emulator
