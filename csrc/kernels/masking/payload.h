// The layout of a range of words: the numbers of each tensor, one or two to a word.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/masking/checksum.h"
#include "kernels/numbers.h"

namespace falkor::kernels {

// One tensor's numbers, floats or 64-bit integers, which take the words from `position` on.
struct Segment {
  void* data;
  Format format;
  size_t position;
  size_t size;
  bool paired;  // floats 2i and 2i + 1 share word i, as low + high 2^32
  // If set, numbers in the same format. The words then stand for these minus those in `data`.
  const void* start = nullptr;

  [[nodiscard]] size_t words() const { return paired ? ceil_div(size, 2) : size; }
  [[nodiscard]] size_t end() const { return position + words(); }
};

// Segments in order, with no gaps. The list itself is always in host memory.
using Segments = std::vector<Segment>;

inline size_t payload_words(const Segments& segments) {
  return segments.empty() ? 0 : segments.back().end();
}

// Calls visit(segment, first, count) for the words of each segment that lie within [begin, end).
template <class Visit>
void for_each_piece(const Segments& segments, size_t begin, size_t end, const Visit& visit) {
  auto segment = std::partition_point(segments.begin(), segments.end(),
                                      [&](const Segment& s) { return s.end() <= begin; });
  for (; segment != segments.end() && segment->position < end; ++segment) {
    const size_t first = std::max(begin, segment->position);
    const size_t last = std::min(end, segment->end());
    visit(*segment, first - segment->position, last - first);
  }
}

}  // namespace falkor::kernels
