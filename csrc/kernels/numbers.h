// Arrays of numbers whose type is known only at run time.
#pragma once

#include "aes/platform.h"

namespace falkor::kernels {

// Integers are written mod 2^width, so the narrow formats serve unsigned types and bool too.
enum class Format : uint8_t {
  kFloat64,
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt64,
  kUInt64,
  kInt32,
  kInt16,
  kInt8,
};

// Both 16-bit floats convert without a branch, rounding to nearest with ties to even. Neither
// makes a subnormal float on the way, since torch may be set to flush those to zero.
struct Float16 {
  uint16_t bits;

  FALKOR_SHARED explicit Float16(float x) {
    const uint32_t wide = bit_cast<uint32_t>(x), magnitude = wide & 0x7fffffff;
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5F) - (126U << 23);
    const uint32_t normal = (magnitude - (112U << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    const uint32_t number = magnitude < (113U << 23) ? subnormal : smaller(normal, 0x7c00U);
    bits = (magnitude > 0x7f800000 ? 0x7e00 : number) | ((wide >> 16) & 0x8000);
  }

  FALKOR_SHARED explicit operator float() const {
    const uint32_t all = bits, exponent = all & 0x7c00;
    const uint32_t subnormal = -static_cast<uint32_t>(exponent == 0);
    const uint32_t special = -static_cast<uint32_t>(exponent == 0x7c00);
    const uint32_t wide = ((all & 0x7fff) << 13) + (112U << 23) + (subnormal & (1U << 23));
    const float magnitude =
        bit_cast<float>(wide | (special & 0x7f800000)) - bit_cast<float>(subnormal & (113U << 23));
    return bit_cast<float>(bit_cast<uint32_t>(magnitude) | ((all & 0x8000) << 16));
  }
};

struct BFloat16 {
  uint16_t bits;

  FALKOR_SHARED explicit BFloat16(float x) {
    const auto wide = bit_cast<uint32_t>(x);
    bits = (wide & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
  }

  FALKOR_SHARED explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct Numbers {
  void* data;
  Format format;

  // Stores values from index `first` on. A float that goes to an integer format must fit int64_t.
  template <class Value>
  FALKOR_SHARED void write(size_t first, const Value* values, size_t count) const {
    switch (format) {
      case Format::kFloat64: return write_as<double, double>(first, values, count);
      case Format::kFloat32: return write_as<float, float>(first, values, count);
      case Format::kFloat16: return write_as<Float16, float>(first, values, count);
      case Format::kBFloat16: return write_as<BFloat16, float>(first, values, count);
      case Format::kInt32: return write_as<uint32_t, int64_t>(first, values, count);
      case Format::kInt16: return write_as<uint16_t, int64_t>(first, values, count);
      case Format::kInt8: return write_as<uint8_t, int64_t>(first, values, count);
      default: return write_as<uint64_t, int64_t>(first, values, count);
    }
  }

  // For the float formats.
  [[nodiscard]] FALKOR_SHARED double read(size_t index) const {
    switch (format) {
      case Format::kFloat64: return static_cast<const double*>(data)[index];
      case Format::kFloat32: return static_cast<const float*>(data)[index];
      case Format::kFloat16: return static_cast<float>(static_cast<const Float16*>(data)[index]);
      default: return static_cast<float>(static_cast<const BFloat16*>(data)[index]);
    }
  }

 private:
  template <class Stored, class Via, class Value>
  FALKOR_SHARED void write_as(size_t first, const Value* values, size_t count) const {
    Stored* out = static_cast<Stored*>(data) + first;
    for (size_t i = 0; i < count; ++i) out[i] = static_cast<Stored>(static_cast<Via>(values[i]));
  }
};

}  // namespace falkor::kernels
