// AMX, Intel's matrix unit: eight tile registers of up to 16 rows by a cache line, and products between them.
//
// Cells (formats.h) already have the layout of its right operand. A row of a product does not
// depend on the other rows, so results stay independent of the batch. Registers 0 to 3 hold sums, 4 and 5
// the left operands, and 6 and 7 the right ones.
#pragma once

#include <amx_instructions.h>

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
      AmxConfig shape;
      for (int i = 0; i < 8; ++i) {
        shape.bytes[i] = i / 2 == 2 ? left_bytes : kLineBytes;
        shape.rows[i] = i < 6 ? rows : left_bytes / 4;
      }
      amx_configure(shape);
    }
  }
  ~AmxShape() {
    if constexpr (Used) amx_release();
  }
};

// Calls body(Constant<i>) for each i below Count, since a register's number is part of its instruction.
template <int Count, class Body>
TUNE_INLINE void for_each_constant(const Body& body) {
  if constexpr (Count > 1) for_each_constant<Count - 1>(body);
  body(Constant<Count - 1>{});
}

}  // namespace
}  // namespace tune
