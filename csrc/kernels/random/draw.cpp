#include "kernels/random/draw.h"

#include "kernels/parallel.h"
#include "kernels/random/rejection_tile.h"

namespace falkor::kernels {
namespace {

constexpr size_t kStreamTileBytes = size_t{32} * 1024;
constexpr size_t kStreamBytesPerThread = 4 * kStreamTileBytes;

// `bytes` is a multiple of 8.
void keystream(const aes::Backend& backend, const Call& call, uint64_t first_block, void* out,
               size_t bytes) {
  const uint64_t iv[2] = {__builtin_bswap64(call.number), 0};
  backend.sum_streams({call.key, reinterpret_cast<const uint8_t*>(iv), 1}, first_block,
                      static_cast<uint64_t*>(out), bytes / 8, aes::Write::kSum);
}

template <class Value>
bool holds(Format format) {
  if (std::is_integral_v<Value>) return format == Format::kInt64 || format == Format::kUInt64;
  return format == (std::is_same_v<Value, float> ? Format::kFloat32 : Format::kFloat64);
}

// The values may take the place of the bits that they come from.
template <class S>
void sample(S sampler, const void* stream, size_t groups, typename S::Value* values) {
  const auto* bits = static_cast<const typename S::Bits*>(stream);
  for (size_t i = 0; i < groups; ++i) sampler(bits[i], values + (i * S::kValues));
}

// Once for each type of value, not for each sampler.
template <class Value>
__attribute__((noinline)) void convert(const aes::Backend& backend, Numbers out, size_t first,
                                       const Value* values, size_t count) {
  vectorised(backend, [=] { out.write(first, values, count); });
}

template <class S>
void draw_direct(Cpu cpu, const Call& call, const S& sampler, const Draw& job) {
  using Value = typename S::Value;
  constexpr size_t kGroupBytes = sizeof(typename S::Bits);
  constexpr size_t kTile = kStreamTileBytes / kGroupBytes * S::kValues;
  const aes::Backend& backend = aes::backend();
  cpu = at_most(cpu, job.size / S::kValues * kGroupBytes / kStreamBytesPerThread);

  for_each_tile(cpu, job.size, kTile, [&](size_t begin, size_t end) {
    const size_t count = end - begin, groups = ceil_div(count, S::kValues);
    const size_t bytes = ceil_div(groups * kGroupBytes, 8) * 8;
    alignas(64) uint8_t stream_buffer[kStreamTileBytes];
    alignas(64) Value value_buffer[kTile];
    const bool direct = holds<Value>(job.out.format) && count % S::kValues == 0;
    Value* values = direct ? static_cast<Value*>(job.out.data) + begin : value_buffer;
    // Writing the keystream to the output hides the wait for that memory behind the AES.
    const bool in_place =
        kGroupBytes == S::kValues * sizeof(Value) && bytes == count * sizeof(Value);
    void* stream = in_place ? static_cast<void*>(values) : stream_buffer;

    keystream(backend, call, begin / S::kValues * kGroupBytes / aes::kBlockBytes, stream, bytes);
    vectorised(backend, [=] { sample(sampler, stream, groups, values); });
    if (!direct) convert(backend, job.out, begin, values, count);
  });
}

template <class S>
void draw_by_rejection(Cpu cpu, const Call& call, const S& sampler, const Draw& job) {
  using Tile = RejectionTile<S>;
  const aes::Backend& backend = aes::backend();
  for_each_tile(at_most(cpu, job.size / (4 * Tile::kSize)), job.size, Tile::kSize,
                [&](size_t begin, size_t end) {
                  Tile tile(job, begin, end);
                  for (uint64_t block = begin; tile.first_pending() < tile.end_of_pending();
                       block += kBlocksPerAttempt) {
                    const size_t first = tile.first_pending(), span = tile.end_of_pending() - first;
                    keystream(backend, call, block + first, tile.bits + first,
                              span * sizeof(TwoWords));
                    vectorised(backend, [&] { tile.attempt_pending(sampler); });
                  }
                  convert(backend, job.out, begin, tile.values, end - begin);
                });
}

}  // namespace

void draw(Cpu cpu, const Call& call, const Sampler& sampler, const Draw& job) {
  std::visit(
      [&](const auto& chosen) {
        if constexpr (kRejects<std::decay_t<decltype(chosen)>>) {
          draw_by_rejection(cpu, call, chosen, job);
        } else {
          draw_direct(cpu, call, laid_out(chosen), job);
        }
      },
      sampler);
}

// Fisher and Yates's shuffle, inside out: element i goes to one of the first i + 1 places.
void permute(const Call& call, Span<int64_t> out) {
  constexpr size_t kTile = 1024, kLookAhead = 24;
  const aes::Backend& backend = aes::backend();
  for_each_tile({1}, out.size, kTile, [&](size_t begin, size_t end) {
    TwoWords bits[kTile];
    uint64_t places[kTile];
    const size_t count = end - begin;
    keystream(backend, call, begin, bits, count * sizeof *bits);
    for (size_t i = 0; i < count; ++i) places[i] = LongFraction(bits[i]).take(begin + i + 1);
    for (size_t i = 0; i < count; ++i) {
      __builtin_prefetch(out.data + places[std::min(i + kLookAhead, count - 1)], 1);
      const auto element = static_cast<int64_t>(begin + i);
      out.data[element] = element;
      std::swap(out.data[element], out.data[places[i]]);
    }
  });
}

}  // namespace falkor::kernels
