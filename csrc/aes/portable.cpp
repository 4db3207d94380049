// Bitsliced AES for CPUs with no AES instructions. It has no table to index by a secret.
#include "aes/bitsliced.h"

#define FALKOR_ISA
#include "aes/entry_points.h"

namespace falkor::aes {
namespace {

using Planes = bitsliced::Planes<bitsliced::VectorPlane>;

struct Bitsliced {
  using Vector = uint64_t __attribute__((vector_size(sizeof(Planes))));
  static constexpr size_t kInFlight = 1;

  static Vector broadcast(Block block) {
    const auto b = bitsliced::VectorPlane(block);
    return bit_cast<Vector>(Planes{{b, b, b, b, b, b, b, b}});
  }
  static Vector shuffle(const Vector& bytes, const Vector& order) {
    const auto* from = reinterpret_cast<const uint8_t*>(&bytes);
    const auto* index = reinterpret_cast<const uint8_t*>(&order);
    uint8_t to[sizeof(Vector)];
    for (size_t i = 0; i < sizeof to; ++i) {
      to[i] = index[i] < kBlockBytes ? from[i - (i % kBlockBytes) + index[i]] : 0;
    }
    return load<Vector>(to);
  }
  static Vector round_key(const Vector& key) {
    return bit_cast<Vector>(transpose(bit_cast<Planes>(key)));
  }
  static Vector first(const Vector& blocks, const Vector& key) { return round_key(blocks) ^ key; }
  static Vector round(const Vector& state, const Vector& /*before*/, const Vector& after) {
    return bit_cast<Vector>(mix_columns(substitute_and_shift_rows(bit_cast<Planes>(state)))) ^
           after;
  }
  static Vector last(const Vector& state, const Vector& /*before*/, const Vector& after) {
    return round_key(bit_cast<Vector>(substitute_and_shift_rows(bit_cast<Planes>(state))) ^ after);
  }
};

}  // namespace

const Backend kPortable = make_backend<Bitsliced>("portable", [] { return true; }, 128);

}  // namespace falkor::aes
