// The matmul's innermost work: staging a tile of rows, and multiplying it with a slice of one panel.
#pragma once

#include "amx.h"
#include "matrix.h"
#include "prefetch.h"

namespace tune {
namespace {

constexpr int kAmxTileRows = 2 * kAmxRows;

// One chunk of one row. `fill` stages a chunk of several rows, which lie `stride` floats apart.
template <class Format>
struct Staged {
  static TUNE_INLINE void fill(Staged* to, int rows, const float* x, size_t stride) {
    for (int r = 0; r < rows; ++r, x += stride)
      TUNE_UNROLL for (int i = 0; i < kChunkInputs<Format>; i += kLanes) Format::Operand::write(to[r].values + i, load(x + i));
  }

  OperandOf<Format> values[kChunkInputs<Format>];
};

// Each chunk has a scale of its own, so an outlier costs precision only to its neighbours.
template <>
struct Staged<Int8> {
  static constexpr int kInputs = kChunkInputs<Int8>;

  // In three passes, so that the slow reductions and divisions of different rows overlap.
  static TUNE_INLINE void fill(Staged* to, int rows, const float* x, size_t stride) {
    for (int r = 0; r < rows; ++r) {
      Vec top = splat(1e-30f);
      TUNE_UNROLL for (int i = 0; i < kInputs; i += kLanes) top = greater(top, magnitude(load(x + r * stride + i)));
      to[r].scale = max_of(top) * (1.0f / 127);
    }
    Ints totals[kAmxTileRows];
    for (int r = 0; r < rows; ++r) {
      const Vec factor = splat(1 / to[r].scale);
      Ints total{};
      TUNE_UNROLL for (int i = 0; i < kInputs; i += kLanes) {
        const Ints rounded = round_to_int(load(x + r * stride + i) * factor);
        store(to[r].values + i, narrow(rounded));
        total += rounded;
      }
      totals[r] = total;
    }
    for (int r = 0; r < rows && kInt8Offset; ++r)
      to[r].correction = -kInt8Offset * Ints(reduce(Vec(totals[r]), [](Vec a, Vec b) { return Vec(Ints(a) + Ints(b)); }))[0];
  }

  int8_t values[kInputs];
  float scale;
  int32_t correction;  // cancels the offset of the stored weights
};

// Prefetching for several tiles: each requests its share of the next slice, so memory is busy during all of them.
struct SliceAhead {
  TUNE_INLINE void step(const Byte*) {
    TUNE_UNROLL for (int i = 0; i < kStepBytes; i += kLineBytes) prefetch_far(next + i);
    next += stride;
  }
  TUNE_INLINE void chunk(const Byte*) {
    for (size_t i = 0; i < kAmxRows * stride; i += kLineBytes) prefetch_far(next + i);
    next += kAmxRows * stride;
  }

  const Byte* next;
  size_t stride;
};

// Prefetching for a single tile, which is bound by memory.
struct StreamAhead {
  TUNE_INLINE void step(const Byte* w) {
    TUNE_UNROLL for (int i = 0; i < kStepBytes; i += kLineBytes) prefetch_stream(w + i, staggered);
  }
  TUNE_INLINE void chunk(const Byte* w) {
    for (int i = 0; i < kAmxRows; ++i) step(w + i * kStepBytes);
  }

  bool staggered = likes_staggered_streams();
};

using RowSums = Vec[2];

template <int Rows, class Format, class Lookahead>
__attribute__((noinline)) void multiply(const Staged<Format>* x, const Byte* w, int chunks, RowSums* totals,
                                        Lookahead ahead) {
  Vec sums[Rows][2];
  TUNE_UNROLL for (int r = 0; r < Rows; ++r) sums[r][0] = totals[r][0], sums[r][1] = totals[r][1];
  for (const Staged<Format>* end = x + chunks * Rows; x != end; x += Rows) {
    _Pragma("GCC unroll 1") for (int i = 0; i < kChunkInputs<Format>; i += Format::kDepth, w += kStepBytes) {
      ahead.step(w);
      accumulate<Format, kChunkInputs<Format>>(sums, opaque(x->values + i), [&](int c) { return w + c * kVecBytes; });
    }
  }
  TUNE_UNROLL for (int r = 0; r < Rows; ++r) totals[r][0] = sums[r][0], totals[r][1] = sums[r][1];
}

// Each chunk's integer sums are scaled into float ones, so a tile has two sets of registers and fewer rows.
template <int Rows, class Lookahead>
__attribute__((noinline)) void multiply(const Staged<Int8>* x, const Byte* w, int chunks, RowSums* totals,
                                        Lookahead ahead) {
  Vec scaled[Rows][2];
  TUNE_UNROLL for (int r = 0; r < Rows; ++r) scaled[r][0] = totals[r][0], scaled[r][1] = totals[r][1];
  for (const Staged<Int8>* end = x + chunks * Rows; x != end; x += Rows) {
    Ints sums[Rows][2];
    TUNE_UNROLL for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = (kInt8Offset ? x[r].correction : 0) + Ints{};
    _Pragma("GCC unroll 1") for (int i = 0; i < kChunkInputs<Int8>; i += Int8::kDepth, w += kStepBytes) {
      ahead.step(w);
      const Words left = load<Words>(w), right = load<Words>(w + kVecBytes);
      const int8_t* values = opaque(x->values + i);
      TUNE_UNROLL for (int r = 0; r < Rows; ++r) {
        const Words four = splat_word(load<uint32_t>(values + r * sizeof *x));
        sums[r][0] = dot_int8(left, four, sums[r][0]);
        sums[r][1] = dot_int8(right, four, sums[r][1]);
      }
    }
    TUNE_UNROLL for (int r = 0; r < Rows; ++r)
      TUNE_UNROLL for (int c = 0; c < 2; ++c) add_product(scaled[r][c], to_float(sums[r][c]), splat(x[r].scale));
  }
  TUNE_UNROLL for (int r = 0; r < Rows; ++r) totals[r][0] = scaled[r][0], totals[r][1] = scaled[r][1];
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
  for (; chunks; --chunks, x += rows, w += Panels<BFloat16>::kChunkBytes) {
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

// Gives the same bits as the vectors. They scale one chunk's sums while AMX works on the next.
template <int Halves, class Lookahead>
__attribute__((noinline)) void multiply_on_amx(const Staged<Int8>* x, int rows, const Byte* w, int chunks,
                                               RowSums* totals, bool is_first, Lookahead ahead) {
  Ints sums[Halves * kAmxRows][2];
  for (int r = 0; is_first && r < rows; ++r) totals[r][0] = totals[r][1] = Vec{};
  for (int chunk = 0; chunk <= chunks; ++chunk, x += rows, w += Panels<Int8>::kChunkBytes) {
    if (chunk < chunks) {
      ahead.chunk(w);
      amx_load<6>(w, kStepBytes);
      amx_load<7>(w + kVecBytes, kStepBytes);
      for_each_constant<2 * Halves>([&]<int I>(Constant<I>) {
        if constexpr (I % 2 == 0) amx_load<4 + I / 2>(x + I / 2 * kAmxRows, sizeof *x);
        amx_clear<I>();
        amx_dot_int8<I, 4 + I / 2, 6 + I % 2>();
      });
    }
    for (int r = 0; chunk > 0 && r < rows; ++r) {
      const Ints correction = x[r - rows].correction + Ints{};
      const Vec scale = splat(x[r - rows].scale);
      TUNE_UNROLL for (int c = 0; c < 2; ++c) totals[r][c] = fma(to_float(sums[r][c] + correction), scale, totals[r][c]);
    }
    if (chunk < chunks)
      for_each_constant<2 * Halves>([&]<int I>(Constant<I>) { amx_store<I>(sums[I / 2 * kAmxRows] + I % 2, sizeof *sums); });
  }
}

}  // namespace
}  // namespace tune
