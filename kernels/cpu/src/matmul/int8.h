// int8 weights with a scale for each output, as a format of the plain product.
#pragma once

#include "int8_dot.h"
#include "plain.h"

namespace tune {
namespace {

struct Int8 {
  using Element = uint8_t;
  using Operand = Int8;
  static constexpr int kDepth = 4;
  static constexpr int kOffset = kHasPairProducts ? 128 : kInt8Offset;  // that is added to a stored weight
  static constexpr int place(int lane, int term) { return lane * 4 + term; }
  static TUNE_INLINE Vec read(const Element* from) { return to_float(widen(load<Quarters>(from) ^ int8_t(kOffset))); }
};

template <> constexpr int kVectorTileRows<Int8> = kInt8TileRows;

template <class Body>
TUNE_INLINE void with_plain_format(Dtype dtype, const Body& body) {
  if (dtype == Dtype::int8) return body(Int8{});
  with_float_format(dtype, body);
}

// Each chunk has a scale of its own, so an outlier costs precision only to its neighbours.
template <>
struct Staged<Int8> {
  static constexpr int kInputs = kChunkInputs<Int8>;

  // In three passes, so that the slow reductions and divisions of different rows overlap.
  static TUNE_INLINE void fill(Staged* to, int rows, const float* x, size_t stride) {
    for (int r = 0; r < rows; ++r) to[r].scale = int8_scale<kInputs, kHasPairProducts>(x + r * stride);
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
    for (int r = 0; r < rows && Int8::kOffset; ++r) to[r].correction = -Int8::kOffset * sum_of(totals[r]);
  }

  int8_t values[kInputs];
  float scale;
  int32_t correction;  // cancels the offset of the stored weights
};

// Each chunk's integer sums are scaled into the float totals.
template <int Rows, class Lookahead>
TUNE_INLINE void multiply_int8_chunk(const Staged<Int8>* x, const Byte* w, RowSums* totals, Lookahead& ahead) {
  ahead.chunk(w);
  Ints sums[Rows][2];
  TUNE_UNROLL for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = (Int8::kOffset ? x[r].correction : 0) + Ints{};
  _Pragma("GCC unroll 1") for (int i = 0; i < kChunkInputs<Int8>; i += Int8::kDepth, w += kStepBytes) {
    ahead.step(w);
    const Words left = load<Words>(w), right = load<Words>(w + kVecBytes);
    const int8_t* values = opaque(x->values + i);
    TUNE_UNROLL for (int r = 0; r < Rows; ++r) {
      const Words four = splat_word(load<uint32_t>(values + r * sizeof *x));
      sums[r][0] = dot_bounded_int8(left, four, sums[r][0]);
      sums[r][1] = dot_bounded_int8(right, four, sums[r][1]);
    }
  }
  TUNE_UNROLL for (int r = 0; r < Rows; ++r)
    TUNE_UNROLL for (int c = 0; c < 2; ++c) totals[r][c] = fma(to_float(sums[r][c]), splat(x[r].scale), totals[r][c]);
}

// A tile has both sets of sums in registers, and so fewer rows. With 16 registers, the float ones stay in memory.
template <int Rows, class Lookahead>
__attribute__((noinline)) void multiply_on_vectors(const Staged<Int8>* x, const Byte* w, int chunks, RowSums* __restrict totals,
                                                   Lookahead ahead) {
  RowSums held[Rows];
  TUNE_UNROLL for (int r = 0; r < Rows; ++r) held[r][0] = totals[r][0], held[r][1] = totals[r][1];
  for (const Staged<Int8>* end = x + chunks * Rows; x != end; x += Rows, w += kChunkBytes<Int8>)
    multiply_int8_chunk<Rows>(x, w, kFewRegisters ? opaque(totals) : held, ahead);
  if constexpr (!kFewRegisters) TUNE_UNROLL for (int r = 0; r < Rows; ++r) totals[r][0] = held[r][0], totals[r][1] = held[r][1];
}

// The product with int8 weights for a few rows.
struct Int8Streams {
  using Activations = Staged<Int8>;
  static constexpr int kRows = lesser(kInt8TileRows, kMostStreamRows);

  static constexpr int most_panels(int) { return Streams::kMost; }

  template <int Rows>
  static __attribute__((noinline)) void multiply(const Activations* x, const Panels& panels, const Streams streams, StreamSums* totals) {
    NearAhead ahead;
    for (int chunk = 0; chunk < panels.chunks; ++chunk, x += Rows)
      for (int s = 0; s < streams.count; ++s)
        multiply_int8_chunk<Rows>(x, streams.first + s * streams.stride + chunk * kChunkBytes<Int8>, totals[s], ahead);
  }
};

// Gives the same bits as the vectors. They scale one chunk's sums while AMX works on the next.
template <int Halves, class Lookahead>
__attribute__((noinline)) void multiply_on_amx(const Staged<Int8>* x, int rows, const Byte* w, int chunks,
                                               RowSums* totals, bool is_first, Lookahead ahead) {
  Ints sums[Halves * kAmxRows][2];
  for (int r = 0; is_first && r < rows; ++r) totals[r][0] = totals[r][1] = Vec{};
  for (int chunk = 0; chunk <= chunks; ++chunk, x += rows, w += kChunkBytes<Int8>) {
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
