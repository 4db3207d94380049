// The state behind a falkor_torch generator: a key and a count of calls, or nothing at all.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <atomic>

#include "kernels/random/draw.h"
#include "ops/random/system_keys.h"
#include "ops/storage.h"

namespace falkor::ops {

// What get_state() returns. Users store it, so the layout of a version never changes.
struct GeneratorState {
  enum Kind : uint64_t { kSystem, kKeyed, kSeeded };  // NOLINT(performance-enum-size)

  char header[8] = {'F', 'L', 'K', 'R', 9, 0, 1, 0};  // as in wire.py: kind 9, version 1
  Kind kind = kSystem;
  uint64_t seed = 0;  // for kSystem, the tag by which a generator knows its own current state
  kernels::Call next{};

  static GeneratorState keyed(const void* key) {
    GeneratorState state;
    state.kind = kKeyed;
    std::memcpy(state.next.key, key, sizeof state.next.key);
    return state;
  }

  static GeneratorState seeded(uint64_t seed) {
    char key[aes::kKeyBytes] = "falkor/v1/seeded-stream";
    store(key + sizeof key - sizeof seed, seed);
    GeneratorState state = keyed(key);
    state.kind = kSeeded;
    state.seed = seed;
    return state;
  }

  static GeneratorState read(const c10::TensorImpl& bytes) {
    at::detail::check_rng_state(bytes);
    constexpr size_t kVersionAt = 6;
    TORCH_CHECK(!bytes.is_python_dispatch(), "a generator state must be a plain tensor");
    TORCH_CHECK(!is_freed(bytes), kFreed);
    const auto* data = static_cast<const char*>(bytes.data());
    const GeneratorState blank;
    TORCH_CHECK(bytes.numel() >= 8 && std::memcmp(data, blank.header, kVersionAt) == 0,
                "this is not the state of a falkor_torch generator");
    TORCH_CHECK(std::memcmp(data, blank.header, sizeof blank.header) == 0,
                "this generator state has a later format version; upgrade falkor_torch");
    TORCH_CHECK(bytes.numel() == sizeof blank && load<GeneratorState>(data).kind <= kSeeded,
                "this generator state is damaged; restore a good copy");
    return load<GeneratorState>(data);
  }

  [[nodiscard]] const char* maker() const {
    if (kind == kSystem) return "secure_generator()";
    return kind == kKeyed ? "secure_generator(key)" : "seeded_generator(seed)";
  }
};

static_assert(sizeof(GeneratorState) == 64);

// torch holds `mutex_` around each of the overrides.
class SecureGenerator final : public c10::GeneratorImpl {
 public:
  static constexpr uint64_t kOtherProcess = UINT64_MAX;  // a fork depth that no process has

  explicit SecureGenerator(const GeneratorState& state, uint64_t made_at_depth = fork_depth())
      : GeneratorImpl(at::kCPU, c10::DispatchKeySet(c10::DispatchKey::CustomRNGKeyId)),
        kind_(state.kind),
        state_(state),
        fork_depth_(made_at_depth) {}

  ~SecureGenerator() override { wipe(state_); }

  static SecureGenerator& of(const std::optional<at::Generator>& generator) {
    auto* impl =
        generator ? dynamic_cast<SecureGenerator*>(generator->unsafeGetGeneratorImpl()) : nullptr;
    TORCH_CHECK(impl != nullptr, "this generator is not one of falkor_torch's");
    return *impl;
  }

  // A key from the system serves one call, so no fork, snapshot or later leak can repeat it.
  kernels::Call next_call() {
    kernels::Call call{};
    if (kind_ == GeneratorState::kSystem) {
      if (tag_ != kNoTag) tag_ = kNoTag;  // read first, so that threads do not contend
      take_system_key(call.key);
      return call;
    }
    check_not_inherited();
    const std::scoped_lock lock(mutex_);
    TORCH_CHECK(state_.next.number < UINT64_MAX, "this generator is used up; take a new key");
    call = state_.next;
    ++state_.next.number;
    return call;
  }

  void set_current_seed(uint64_t seed) override {
    check_has_seed();
    state_ = GeneratorState::seeded(seed);
  }

  [[nodiscard]] uint64_t current_seed() const override {
    check_has_seed();
    return state_.seed;
  }

  uint64_t seed() override {
    uint64_t fresh = 0;
    fill_from_system(&fresh, sizeof fresh);
    set_current_seed(fresh);
    return fresh;
  }

  // The offset is the number of the next call.
  void set_offset(uint64_t offset) override {
    check_has_stream();
    state_.next.number = offset;
  }

  [[nodiscard]] uint64_t get_offset() const override {
    check_has_stream();
    return state_.next.number;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    const GeneratorState state = GeneratorState::read(bytes);
    TORCH_CHECK(state.kind == kind_, "this is the state of a ", state.maker(), ", not of a ",
                state_.maker(), "; restore it into one of its own kind");
    TORCH_CHECK(kind_ != GeneratorState::kSystem || state.seed == current_tag(),
                "secure_generator() takes a new key for every call, so it cannot return to an "
                "earlier state or follow another generator; to share or resume a stream, such as a "
                "shuffle, use secure_generator(key), or a torch.Generator if it is no secret");
    state_ = state;
    fork_depth_ = fork_depth();
  }

  [[nodiscard]] c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    check_not_inherited();
    // Not through the dispatcher, where a mode could hand back a tensor with no memory.
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof state_}, at::kByte);
    if (kind_ == GeneratorState::kSystem) state_.seed = current_tag();
    store(bytes.mutable_data_ptr(), state_);
    return bytes.getIntrusivePtr();
  }

 private:
  [[nodiscard]] GeneratorImpl* clone_impl() const override {
    check_not_inherited();
    return new SecureGenerator(state_);
  }

  // Random, and new after each draw and each fork, so no other generator or moment has the same.
  uint64_t current_tag() const {
    uint64_t tag = tag_;
    if (tag == kNoTag || fork_depth_ != fork_depth()) {
      fill_from_system(&tag, sizeof tag);
      tag_ = tag;
      fork_depth_ = fork_depth();
    }
    return tag;
  }

  void check_has_seed() const {
    TORCH_CHECK(kind_ == GeneratorState::kSeeded,
                "a secure generator has no seed, as 64 bits could be guessed; for numbers that "
                "repeat, use secure_generator(key), or seeded_generator(seed) in tests");
  }

  void check_has_stream() const {
    TORCH_CHECK(kind_ != GeneratorState::kSystem,
                "secure_generator() takes a new key for every call, so it has no offset");
  }

  void check_not_inherited() const {
    TORCH_CHECK(kind_ != GeneratorState::kKeyed || fork_depth_ == fork_depth(),
                "this keyed generator came from another process, and would repeat its numbers; "
                "make one with a key of its own in each process, in a function and not on import, "
                "or use secure_generator() with no key");
  }

  static constexpr uint64_t kNoTag = 0;

  const GeneratorState::Kind kind_;
  mutable GeneratorState state_;
  mutable uint64_t fork_depth_;
  mutable std::atomic<uint64_t> tag_{kNoTag};
};

}  // namespace falkor::ops
