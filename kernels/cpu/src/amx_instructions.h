// AMX's instructions. A test puts a header of this name in front of it, which does the same in software.
#pragma once

#include "vec.h"

namespace tune {
namespace {

// The size of each tile register.
struct alignas(kLineBytes) AmxConfig {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t bytes[16] = {};
  uint8_t rows[16] = {};
};

TUNE_INLINE void amx_configure(const AmxConfig& config) { asm volatile("ldtilecfg %0" ::"m"(config)); }
TUNE_INLINE void amx_release() { asm volatile("tilerelease"); }

// GCC's intrinsics for these do not tell it that they touch memory.
template <int Register>
TUNE_INLINE void amx_load(const void* from, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Register) : "memory");
}

// A streaming load, for rows that are read once and should not displace others from the L1 cache.
template <int Register>
TUNE_INLINE void amx_stream(const void* from, size_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Register) : "memory");
}

template <int Register>
TUNE_INLINE void amx_store(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(Register) : "memory");
}

template <int Register>
TUNE_INLINE void amx_clear() { asm volatile("tilezero %%tmm%c0" ::"i"(Register)); }

template <int Sums, int Left, int Right>
TUNE_INLINE void amx_dot_bfloat16() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
}

// Signed on the left, and unsigned on the right.
template <int Sums, int Left, int Right>
TUNE_INLINE void amx_dot_int8() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
}

}  // namespace
}  // namespace tune
