#pragma once

#include <pthread.h>

#include <cstdint>

namespace falkor::ops {
namespace detail {

inline uint64_t forks = 0;
inline const int kForksAreCounted = pthread_atfork(nullptr, nullptr, []() noexcept { ++forks; });

}  // namespace detail

// How many forks lie between the process that loaded this library and the calling one.
inline uint64_t fork_depth() { return detail::forks; }

}  // namespace falkor::ops
