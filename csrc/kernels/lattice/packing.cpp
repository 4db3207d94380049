#include "kernels/lattice/packing.h"

#include "kernels/parallel.h"

namespace falkor::lattice {
namespace {

constexpr size_t kWordBytes = sizeof(uint64_t);

// Calls move(i, size) on each number in order. Moving a whole word is faster, and is allowed where
// the excess falls on later numbers of the same tile.
template <class Move>
void for_each_number(kernels::Cpu cpu, size_t count, size_t width, const Move& move) {
  kernels::for_each_tile(cpu, count, 2 * kernels::kTileWords, [&](size_t begin, size_t end) {
    const Move own = move;  // which no store can alias
    size_t i = begin;
    for (; i + kWordBytes <= end; ++i) own(i, kWordBytes);
    for (; i < end; ++i) own(i, width);
  });
}

}  // namespace

void pack(kernels::Cpu cpu, kernels::Span<const uint64_t> words, size_t width, uint8_t* bytes) {
  for_each_number(cpu, words.size, width, [=](size_t i, size_t size) {
    memcpy(bytes + (i * width), words.data + i, size);
  });
}

void add_packed(kernels::Cpu cpu, const uint8_t* bytes, size_t width,
                kernels::Span<uint64_t> total) {
  for_each_number(cpu, total.size, width, [=](size_t i, size_t size) {
    uint64_t word = 0;
    memcpy(&word, bytes + (i * width), size);
    total.data[i] += word;
  });
}

}  // namespace falkor::lattice
