// Software prefetching of memory that is about to be read. It changes no result.
#pragma once

#include "vec.h"

namespace tune {
namespace {

TUNE_INLINE void prefetch_near(const Byte* address) { __builtin_prefetch(address, 0, 3); }
TUNE_INLINE void prefetch_far(const Byte* address) { __builtin_prefetch(address, 0, 2); }

TUNE_INLINE bool likes_staggered_streams() {
#if defined(__x86_64__)
  return __builtin_cpu_is("intel") || __builtin_cpu_is("znver2");
#else
  return false;
#endif
}

// Called for each line of a long read. A core loses a quarter of its bandwidth with the wrong one of two patterns.
//
// Zen 4 wants one plain stream, kept out of the shared cache. Intel's cores and Zen 2 follow one stream for
// each 4 KiB page, and need several under way. So there the requests go round the next eight pages, an eighth of
// each, and every page is complete just as the read reaches it:
//
//   reading  [........] [.......x] [......x ] [.....x  ]  ...  [x       ]
TUNE_INLINE void prefetch_stream(const Byte* line, bool staggered) {
  static constexpr struct Distances {
    int32_t bytes[64];
    constexpr Distances() : bytes() {
      for (int i = 0; i < 64; ++i) bytes[i] = (8 - i % 8) * 4096 + (i % 8 * 8 + i / 8 - i) * kLineBytes;
    }
  } distances;
  if (staggered) prefetch_near(line + distances.bytes[reinterpret_cast<uintptr_t>(line) / kLineBytes % 64]);
  else __builtin_prefetch(line + 4096, 0, 0);
}

}  // namespace
}  // namespace tune
