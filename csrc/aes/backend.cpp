#include "aes/backend.h"

#include <cstdlib>
#include <stdexcept>

namespace falkor::aes {
namespace {

const Backend& choose_backend() {
  const auto usable = usable_backends();
  const char* forced = std::getenv("FALKOR_AES_BACKEND");
  if (forced == nullptr || *forced == '\0') return *usable.front();

  std::string names;
  for (const Backend* candidate : usable) {
    if (std::strcmp(candidate->name, forced) == 0) return *candidate;
    names += (names.empty() ? "" : ", ") + std::string(candidate->name);
  }
  throw std::invalid_argument("FALKOR_AES_BACKEND is '" + std::string(forced) +
                              "', which this CPU cannot run. Unset it, or choose from: " + names);
}

}  // namespace

std::vector<const Backend*> usable_backends() {
  const Backend* const compiled[] = {
#ifdef __x86_64__
      &kVaes512, &kVaes256, &kAesNi,
#elif defined(__aarch64__)
      &kArmV8,
#endif
      &kPortable};
  std::vector<const Backend*> usable;
  for (const Backend* candidate : compiled) {
    if (candidate->runs_here()) usable.push_back(candidate);
  }
  return usable;
}

const Backend& backend() {
  static const Backend& chosen = choose_backend();
  return chosen;
}

}  // namespace falkor::aes
