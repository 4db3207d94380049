// The layout of a masked vector: a word for each number of each tensor, then a trailer.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/checksum.h"
#include "kernels/numbers.h"

namespace falkor::kernels {

// One tensor's numbers, floats or 64-bit integers, which take the words from `position` on.
struct Segment {
  void* data;
  Format format;
  size_t position;
  size_t size;
};

// Segments in order, with no gaps. The list itself is always in host memory.
using Segments = std::vector<Segment>;

struct Trailer {
  uint64_t weight;
  uint64_t count;       // 1 from each client
  Checksums checksums;  // of the payload and the two words above
};

constexpr size_t kTrailerWords = sizeof(Trailer) / sizeof(uint64_t);
constexpr size_t kCheckedTrailerWords = offsetof(Trailer, checksums) / sizeof(uint64_t);

inline size_t payload_words(const Segments& segments) {
  return segments.empty() ? 0 : segments.back().position + segments.back().size;
}

// Calls visit(segment, first, count) for the numbers of each segment within words [begin, end).
template <class Visit>
void for_each_piece(const Segments& segments, size_t begin, size_t end, const Visit& visit) {
  auto segment = std::partition_point(segments.begin(), segments.end(), [&](const Segment& s) {
    return s.position + s.size <= begin;
  });
  for (; segment != segments.end() && segment->position < end; ++segment) {
    const size_t first = std::max(begin, segment->position);
    const size_t last = std::min(end, segment->position + segment->size);
    visit(*segment, first - segment->position, last - first);
  }
}

}  // namespace falkor::kernels
