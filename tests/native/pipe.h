// The driver's side of tests/native/driver.py: integers, and blobs with their size in front.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace pipe_io {

inline uint64_t read_integer() {
  uint64_t value = 0;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) std::exit(0);
  return value;
}

// Each blob has an allocation of its exact size, so that AddressSanitizer sees an overrun.
template <class T = uint8_t>
std::vector<T> read_blob() {
  std::vector<T> items(read_integer() / sizeof(T));
  if (!items.empty() && std::fread(items.data(), sizeof(T), items.size(), stdin) == 0) std::abort();
  return items;
}

template <class T>
void write_blob(const std::vector<T>& items) {
  const uint64_t bytes = items.size() * sizeof(T);
  std::fwrite(&bytes, sizeof bytes, 1, stdout);
  if (bytes > 0) std::fwrite(items.data(), 1, bytes, stdout);
  std::fflush(stdout);
}

}  // namespace pipe_io
