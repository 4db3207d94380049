// The ARMv8 cryptography extension.
#ifdef __aarch64__
#include <arm_neon.h>
#include <asm/hwcap.h>
#include <sys/auxv.h>

#define FALKOR_ISA __attribute__((target("+crypto")))
#include "aes/entry_points.h"

namespace falkor::aes {
namespace {

struct ArmV8 {
  using Vector = Block;
  static constexpr size_t kInFlight = 8;

  FALKOR_ISA static Vector broadcast(Block block) { return block; }
  FALKOR_ISA static Vector shuffle(Vector bytes, Vector order) {
    return Vector(vqtbl1q_u8(uint8x16_t(bytes), uint8x16_t(order)));
  }
  FALKOR_ISA static Vector round_key(Vector key) { return key; }
  FALKOR_ISA static Vector first(Vector blocks, Vector /*key*/) { return blocks; }
  FALKOR_ISA static Vector round(Vector state, Vector before, Vector /*after*/) {
    return Vector(vaesmcq_u8(vaeseq_u8(uint8x16_t(state), uint8x16_t(before))));
  }
  FALKOR_ISA static Vector last(Vector state, Vector before, Vector after) {
    return Vector(vaeseq_u8(uint8x16_t(state), uint8x16_t(before))) ^ after;
  }
};

bool runs_here() { return (getauxval(AT_HWCAP) & HWCAP_AES) != 0; }

}  // namespace

const Backend kArmV8 = make_backend<ArmV8>("armv8", runs_here, 128);

}  // namespace falkor::aes
#endif
