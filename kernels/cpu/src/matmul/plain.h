// The product with weights whose cells are multiplied as they are stored: floats, and int8 with a scale for each output.
#pragma once

#include <type_traits>

#include "amx.h"
#include "streams.h"
#include "vecmath.h"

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

// A chunk is the inputs whose activations fill a cache line.
template <class Format> constexpr int kChunkInputs = kLineBytes / sizeof(OperandOf<Format>);
template <class Format> constexpr int kChunkSteps = kChunkInputs<Format> / Format::kDepth;
template <class Format> constexpr int kChunkBytes = kChunkSteps<Format> * kStepBytes;

template <class Body>
TUNE_INLINE void with_plain_format(Dtype dtype, const Body& body) {
  if (dtype == Dtype::int8) return body(Int8{});
  with_float_format(dtype, body);
}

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

template <class Format, bool Amx>
class PlainProduct {
  static constexpr int kSliceBytes = 48 << 10;

 public:
  using Activations = Staged<Format>;
  static constexpr int kRows = Amx ? kAmxTileRows : std::is_same_v<Format, Int8> ? kInt8TileRows : kTileRows;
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
