// The product with weights whose cells are multiplied as they are stored. This has the floats, and int8.h adds integers.
#pragma once

#include "amx.h"
#include "streams.h"
#include "vecmath.h"

namespace tune {
namespace {

// A chunk is the inputs whose activations fill a cache line.
template <class Format> constexpr int kChunkInputs = kLineBytes / sizeof(OperandOf<Format>);
template <class Format> constexpr int kChunkSteps = kChunkInputs<Format> / Format::kDepth;
template <class Format> constexpr int kChunkBytes = kChunkSteps<Format> * kStepBytes;
template <class Format> constexpr int kVectorTileRows = kTileRows;

template <class Format>
Panels plain_panels(const Matrix& matrix) {
  return {matrix, kChunkInputs<Format>, 8 * sizeof(typename Format::Element)};
}

// One chunk of one row. `fill` stages a chunk of several rows, which lie `stride` floats apart.
template <class Format>
struct Staged {
  static constexpr int kInputs = kChunkInputs<Format>;

  static TUNE_INLINE void fill(Staged* to, int rows, const float* x, size_t stride) {
    for (int r = 0; r < rows; ++r, x += stride)
      TUNE_UNROLL for (int i = 0; i < kChunkInputs<Format>; i += kLanes) Format::Operand::write(to[r].values + i, load(x + i));
  }

  OperandOf<Format> values[kChunkInputs<Format>];
};

// Prefetching for several tiles: each requests its share of the next slice, so memory is busy during all of them.
struct ChunksAhead {
  TUNE_INLINE void step(const Byte*) {}
  TUNE_INLINE void chunk(const Byte*) {
    for (size_t i = 0; i < stride; i += kLineBytes) prefetch_far(next + i);
    next += stride;
  }

  const Byte* next;
  size_t stride;  // for each chunk
};

// Prefetching for a single tile, which is bound by memory. AMX has no steps.
template <bool Amx>
struct StreamAhead {
  TUNE_INLINE void step(const Byte* w) {
    TUNE_UNROLL for (int i = 0; i < kStepBytes; i += kLineBytes) prefetch_stream(w + i, staggered);
  }
  TUNE_INLINE void chunk(const Byte* w) {
    for (int i = 0; Amx && i < kAmxRows; ++i) step(w + i * kStepBytes);
  }

  bool staggered = likes_staggered_streams();
};

// Prefetching for one of several `Streams`.
struct NearAhead {
  TUNE_INLINE void step(const Byte* w) { Streams::request_beyond<kStepBytes>(w); }
  TUNE_INLINE void chunk(const Byte*) {}
};

template <int Rows, class Format, class Lookahead>
__attribute__((noinline)) void multiply_on_vectors(const Staged<Format>* x, const Byte* w, int chunks, RowSums* totals,
                                                   Lookahead ahead) {
  Vec sums[Rows][2];
  TUNE_UNROLL for (int r = 0; r < Rows; ++r) sums[r][0] = totals[r][0], sums[r][1] = totals[r][1];
  for (const Staged<Format>* end = x + chunks * Rows; x != end; x += Rows) {
    ahead.chunk(w);
    _Pragma("GCC unroll 1") for (int i = 0; i < kChunkInputs<Format>; i += 2) {
      TUNE_UNROLL for (int j = 0; j < 2; j += Format::kDepth, w += kStepBytes) {
        ahead.step(w);
        accumulate<Format, kChunkInputs<Format>>(sums, opaque(x->values + i) + j, [&](int c) { return w + c * kVecBytes; });
      }
    }
  }
  TUNE_UNROLL for (int r = 0; r < Rows; ++r) totals[r][0] = sums[r][0], totals[r][1] = sums[r][1];
}

// AMX takes `Halves` whole registers of rows. Those beyond `rows` belong to the next chunk, and their sums are ignored.
template <int Halves, class Lookahead>
__attribute__((noinline)) void multiply_on_amx(const Staged<BFloat16>* x, int rows, const Byte* w, int chunks,
                                               RowSums* totals, bool is_first, Lookahead ahead) {
  const auto place = [&](int i) { return totals[i / 2 * kAmxRows] + i % 2; };
  for_each_constant<2 * Halves>([&]<int I>(Constant<I>) {
    if (is_first) amx_clear<I>();
    else amx_load<I>(place(I), sizeof(RowSums));
  });
  for (; chunks; --chunks, x += rows, w += kChunkBytes<BFloat16>) {
    ahead.chunk(w);
    amx_stream<4>(x, sizeof *x);
    amx_load<6>(w, kStepBytes);
    amx_dot_bfloat16<0, 4, 6>();
    amx_load<7>(w + kVecBytes, kStepBytes);
    amx_dot_bfloat16<1, 4, 7>();
    if constexpr (Halves == 2) {
      amx_stream<5>(x + kAmxRows, sizeof *x);
      amx_dot_bfloat16<2, 5, 6>();
      amx_dot_bfloat16<3, 5, 7>();
    }
  }
  for_each_constant<2 * Halves>([&]<int I>(Constant<I>) { amx_store<I>(place(I), sizeof(RowSums)); });
}

template <class Format, bool Amx>
class PlainProduct {
  static constexpr int kSliceBytes = 48 << 10;

 public:
  using Activations = Staged<Format>;
  static constexpr int kRows = Amx ? kAmxTileRows : kVectorTileRows<Format>;
  static constexpr int kSliceMultiple = 1;
  // A single tile reads each weight once, so there is nothing to keep in cache.
  static int slices(const Panels& panels, int tiles) { return tiles == 1 ? 1 : ceil_div(int(panels.bytes), kSliceBytes); }

  PlainProduct(const Panels&, int rows) : shape_(lesser(rows, kAmxRows), kLineBytes) {}
  void open(const Slice&) {}

  void multiply(const Slice& slice, int tile, const Activations* x, int rows, RowSums* totals, bool is_first) const {
    if (slice.tiles == 1) return run(x, rows, slice.data, slice.chunks, totals, is_first, StreamAhead<Amx>{});
    const size_t stride = ceil_div(kChunkBytes<Format>, slice.tiles);
    const ChunksAhead ahead{slice.next + tile * stride * slice.chunks, stride};
    run(x, rows, slice.data, slice.chunks, totals, is_first, ahead);
  }

  // Adds some chunks to a tile's totals; or, if `is_first`, to zeros.
  template <class Lookahead>
  TUNE_INLINE void run(const Activations* x, int rows, const Byte* w, int chunks, RowSums* totals, bool is_first,
                       Lookahead ahead) const {
    if constexpr (Amx) {
      with_constant<2>(ceil_div(rows, kAmxRows), [&]<int Halves>(Constant<Halves>) {
        multiply_on_amx<Halves>(x, rows, w, chunks, totals, is_first, ahead);
      });
    } else {
      with_constant<kRows>(rows, [&]<int Rows>(Constant<Rows>) {
        if (is_first) TUNE_UNROLL for (int r = 0; r < Rows; ++r) totals[r][0] = totals[r][1] = Vec{};
        multiply_on_vectors<Rows>(x, w, chunks, totals, ahead);
      });
    }
  }

 private:
  const AmxShape<Amx> shape_;
};

}  // namespace
}  // namespace tune
