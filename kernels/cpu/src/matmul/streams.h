// Reading several panels side by side, for products of so few rows that memory bounds them.
//
// A core reads several streams faster than one, and their sums do not wait for each other.
#pragma once

#include "panels.h"
#include "prefetch.h"

namespace tune {
namespace {

constexpr int kMostStreamRows = 6;

// Panels that lie equally far apart.
struct Streams {
  static constexpr int kMost = 4;  // on Zen 2, this reads a quarter faster than one stream, and eight gain nothing
  static constexpr int kBytesAhead = 1024;

  // Is called for each `Bytes` of a stream.
  template <int Bytes>
  static TUNE_INLINE void request_beyond(const Byte* w) {
    TUNE_UNROLL for (int i = 0; i < Bytes; i += kLineBytes) prefetch_near(w + i + kBytesAhead);
  }

  const Byte* first;
  size_t stride;
  int count;
};

using StreamSums = RowSums[kMostStreamRows];  // of one panel

}  // namespace
}  // namespace tune
