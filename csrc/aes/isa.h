// What a back end supplies to the loops in key_schedule.h and keystream.h.
//
// It defines FALKOR_ISA as the attribute that enables its instructions, includes entry_points.h,
// and describes itself in a struct with internal linkage:
//
//   Vector                       whole blocks side by side, as a vector of uint64_t
//   kInFlight                    how many vectors hide the latency of a round
//   broadcast(block)             the block in every lane
//   shuffle(vector, order)       per lane, byte i becomes byte order[i]; 0x80 gives zero
//   round_key(vector)            a round key in the form that the next three take
//   first(blocks, key)           the state before round 1
//   round(state, before, after)  a round, given the round keys on either side of it
//   last(state, before, after)   the final round, back in plain byte order
//
// x86 adds the key after a round and ARM the key before it, which is why rounds get both. A state
// may be in any form that respects xor.
#pragma once

#include "aes/counter.h"

namespace falkor::aes {

using Block = uint64_t __attribute__((vector_size(kBlockBytes)));

template <class Isa>
constexpr size_t kLanes = sizeof(typename Isa::Vector) / kBlockBytes;

}  // namespace falkor::aes
