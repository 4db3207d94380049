// The GPU baselines for mask_sum, after section 7 of the Falkor paper. A thread makes one client's
// stream, CUB sums the threads of a block, and a second kernel sums the blocks.
// docs/paper.md lists where they depart from the paper.
#include <array>
#include <cub/block/block_reduce.cuh>

#include "bytewise_aes.cuh"
#include "kernels/cuda/launch.cuh"

namespace falkor::baselines {
namespace {

namespace cuda = kernels::cuda;
using aes::operator^;  // NOLINT(misc-unused-using-decls)

// Two such blocks fit a multiprocessor with every round key in a register, and one works while the
// other waits at a barrier.
constexpr uint32_t kThreads = 256, kResidentBlocks = 2;

// The table as it is usually indexed.
struct IndexedTable {
  FALKOR_DEVICE static uint32_t entry(uint32_t byte) {
    const auto* rows = reinterpret_cast<const uint32_t (*)[aes::kWarpLanes]>(cuda::shared_memory);
    return rows[byte][threadIdx.x % aes::kWarpLanes];
  }
};

// The same, with the address of the lane's copy worked out once instead of at each look-up.
struct FoldedTable {
  FALKOR_DEVICE static uint32_t entry(uint32_t byte) {
    const auto table = static_cast<uint32_t>(__cvta_generic_to_shared(cuda::shared_memory));
    const uint32_t lane = table + (threadIdx.x % aes::kWarpLanes * 4);
    return *static_cast<const uint32_t*>(
        __cvta_shared_to_generic((byte * aes::kTableRowBytes) + lane));
  }
};

// One table with a copy for each lane, and rotations in place of the other three.
template <class Table>
class OneTableAes {
 public:
  FALKOR_DEVICE static uint4 encrypt(uint4 block, const Schedule& schedule) {
    uint4 s = block ^ schedule.key[0];
    FALKOR_UNROLL
    for (int round = 1; round < aes::kRounds; ++round) {
      s = uint4{mix(s.x, s.y, s.z, s.w), mix(s.y, s.z, s.w, s.x), mix(s.z, s.w, s.x, s.y),
                mix(s.w, s.x, s.y, s.z)} ^
          schedule.key[round];
    }
    return uint4{substitute(s.x, s.y, s.z, s.w), substitute(s.y, s.z, s.w, s.x),
                 substitute(s.z, s.w, s.x, s.y), substitute(s.w, s.x, s.y, s.z)} ^
           schedule.key[aes::kRounds];
  }

 private:
  template <int kRow>
  FALKOR_DEVICE static uint32_t entry(uint32_t column) {
    return Table::entry(__byte_perm(column, 0, 0x4440 + kRow));
  }

  FALKOR_DEVICE static uint32_t mix(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return entry<0>(a) ^ aes::rotate_up<1>(entry<1>(b)) ^ aes::rotate_up<2>(entry<2>(c)) ^
           aes::rotate_up<3>(entry<3>(d));
  }

  // Byte 1 of an entry is the plain S-box.
  FALKOR_DEVICE static uint32_t substitute(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return __byte_perm(__byte_perm(entry<0>(a), entry<1>(b), 0x51),
                       __byte_perm(entry<2>(c), entry<3>(d), 0x51), 0x5410);
  }
};

struct WordPair {
  uint64_t first, second;

  FALKOR_SHARED WordPair operator+(const WordPair& other) const {
    return {first + other.first, second + other.second};
  }
};

using Table = aes::Tables<1>;
using Reduce = cub::BlockReduce<WordPair, kThreads>;

// Thread 0 gets the sum. CUB's storage starts at `shared_byte`.
FALKOR_DEVICE WordPair sum_threads(WordPair value, uint32_t shared_byte) {
  uint4* storage = cuda::shared_memory + (shared_byte / sizeof(uint4));
  return Reduce(*reinterpret_cast<Reduce::TempStorage*>(storage)).Sum(value);
}

FALKOR_DEVICE Schedule expand(const Table& table, const uint4* key) {
  Schedule schedule{{key[0], key[1]}};
  FALKOR_UNROLL
  for (int round = 2; round <= aes::kRounds; ++round) {
    schedule.key[round] = table.next_key(schedule.key[round - 2], schedule.key[round - 1], round);
  }
  return schedule;
}

// Each block of threads writes a row of `pairs` partial sums.
template <class Aes>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    sum_clients(const uint4* keys, const uint4* ivs, size_t clients, size_t pairs,
                WordPair* partial) {
  const Table table(cuda::shared_memory);
  __syncthreads();
  const bool has_client = cuda::first_item() < clients;
  const size_t client = has_client ? cuda::first_item() : 0;
  const Schedule schedule = expand(table, keys + (2 * client));
  const aes::Counter start = aes::to_counter(ivs[client]);

  FALKOR_ROLLED
  for (size_t i = 0; i < pairs; ++i) {
    WordPair mask{};
    if (has_client) mask = bit_cast<WordPair>(Aes::encrypt(aes::to_block(start + i), schedule));
    const WordPair sum = sum_threads(mask, Table::kBytes);
    if (threadIdx.x == 0) partial[(blockIdx.x * pairs) + i] = sum;
    __syncthreads();  // before CUB's storage is used again
  }
}

// A segmented reduction: each block of threads sums one column.
__global__ void sum_rows(const WordPair* partial, size_t rows, WordPair* out) {
  WordPair sum{};
  for (size_t row = threadIdx.x; row < rows; row += kThreads) {
    sum = sum + partial[(row * gridDim.x) + blockIdx.x];
  }
  sum = sum_threads(sum, 0);
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

}  // namespace

extern "C" size_t partial_rows(size_t clients) { return ceil_div(clients, kThreads); }

// `variant` is as in gpu_baselines.py. `out` has room for `pairs` pairs of words,
// and `partial` for partial_rows(clients) times as many. Neither count is 0.
extern "C" void mask_sum(int variant, const uint4* keys, const uint4* ivs, size_t clients,
                         size_t pairs, void* partial, void* out, cudaStream_t stream) {
  const std::array first_kernels{&sum_clients<OneTableAes<IndexedTable>>,
                                 &sum_clients<OneTableAes<FoldedTable>>, &sum_clients<BytewiseAes>};
  const size_t rows = partial_rows(clients);
  constexpr uint32_t kStorageBytes = sizeof(Reduce::TempStorage);
  auto* sums = static_cast<WordPair*>(partial);
  cuda::launch({stream}, {static_cast<uint32_t>(rows), kThreads, Table::kBytes + kStorageBytes},
               first_kernels.at(variant), keys, ivs, clients, pairs, sums);
  cuda::launch({stream}, {static_cast<uint32_t>(pairs), kThreads, kStorageBytes}, sum_rows, sums,
               rows, static_cast<WordPair*>(out));
}

}  // namespace falkor::baselines
