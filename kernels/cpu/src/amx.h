// AMX, Intel's matrix unit: eight tile registers of up to 16 rows by a cache line, and products between them.
//
// Cells (formats.h) already have the layout of its right operand. A row of a product does not
// depend on the other rows, so results stay independent of the batch. Registers 0 to 3 hold sums, 4 and 5
// the left operands, and 6 and 7 the right ones.
#pragma once

#include "formats.h"

namespace tune {
namespace {

#ifdef TUNE_AMX
constexpr bool kHasAmx = true;
#else
constexpr bool kHasAmx = false;
#endif
constexpr int kAmxRows = 16;
constexpr int kAmxTileRows = 2 * kAmxRows;  // of a matmul

template <class Format> constexpr bool kOnAmx = false;
template <> constexpr bool kOnAmx<BFloat16> = kHasAmx;

// Configures this thread's tile registers while it exists. Other libraries in the process configure them too.
template <bool Used>
struct AmxShape {
  AmxShape(int rows, int left_bytes) {
    if constexpr (Used) {
      struct alignas(kLineBytes) {
        uint8_t palette = 1, reserved[15] = {};
        uint16_t bytes[16] = {};
        uint8_t rows[16] = {};
      } shape;
      for (int i = 0; i < 8; ++i) {
        shape.bytes[i] = i / 2 == 2 ? left_bytes : kLineBytes;
        shape.rows[i] = i < 6 ? rows : left_bytes / 4;
      }
      asm volatile("ldtilecfg %0" ::"m"(shape));
    }
  }
  ~AmxShape() {
    if constexpr (Used) asm volatile("tilerelease");
  }
};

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

// Calls body(Constant<i>) for each i below Count, since a register's number is part of its instruction.
template <int Count, class Body>
TUNE_INLINE void for_each_constant(const Body& body) {
  if constexpr (Count > 1) for_each_constant<Count - 1>(body);
  body(Constant<Count - 1>{});
}

}  // namespace
}  // namespace tune
