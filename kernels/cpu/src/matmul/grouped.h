// The product with integer weights in groups: 4 to 8 bits, or 4-bit codes through a table.
//
// Activations are rounded to int8. Each span of 16 or 32 inputs is summed exactly, as integers, and then
// added to the float sum:
//
//   sum += (integer sum * group's scale) * activations' scale + group's offset * sum of the activations
//
// A few rows unpack the codes as they go. More rows unpack a slice once and share it, on vectors or on
// AMX. All three do the same float arithmetic in the same order, so they give the same bits.
#pragma once

#include "amx.h"
#include "scales.h"
#include "streams.h"
#include "vecmath.h"

namespace tune {
namespace {

// An unpacked slice takes about 20 KiB, and stays in the L1 cache.
constexpr int kUnpackedInputs = 8192 / kLanes;

inline Panels grouped_panels(const Matrix& matrix) {
  return {matrix, kGroupedChunkInputs, matrix.quantization.bits, Header(matrix.quantization).bytes()};
}

// One chunk of one row.
struct GroupedActivations {
  static constexpr int kInputs = kGroupedChunkInputs;

  // In two passes, so that the slow reductions and divisions of different rows overlap.
  static TUNE_INLINE void fill(GroupedActivations* to, int rows, const float* x, size_t stride) {
    for (int r = 0; r < rows; ++r) to[r].scale = int8_scale<kInputs>(x + r * stride);
    for (int r = 0; r < rows; ++r) {
      const Vec factor = splat(1 / to[r].scale);
      Ints halves{};  // the first half's sum in the low 16 bits, and the second's above them
      TUNE_UNROLL for (int i = 0; i < kInputs; i += kLanes) {
        const Ints rounded = round_to_int(load(x + r * stride + i) * factor);
        store(to[r].values + i, narrow(rounded));
        halves += Ints(Words(rounded) << (i < kInputs / 2 ? 0 : 16));
      }
      const int32_t both = sum_of(halves), first = int16_t(both), second = int32_t(uint32_t(both) - uint32_t(first)) >> 16;
      to[r].half_sums[0] = float(first) * to[r].scale;
      to[r].half_sums[1] = float(second) * to[r].scale;
      to[r].sum = float(first + second) * to[r].scale;
    }
  }

  template <int Span>
  TUNE_INLINE float sum_of_span(int span) const { return Span == kInputs ? sum : half_sums[span]; }

  int8_t values[kInputs];
  float scale;
  float half_sums[2], sum;  // of the rounded activations
};

// Adds a span's integer sums to a tile's totals. Each stage is done for the whole tile before the next begins, so
// that no instruction waits in the scheduler for the one before it.
template <int Span, int Rows>
TUNE_INLINE void add_span(RowSums* totals, const Ints (*sums)[2], const GroupedActivations* x, int span, const GroupScales& group) {
  Vec values[Rows][2];
  const auto for_each = [&](const auto& stage) __attribute__((always_inline)) {
    TUNE_UNROLL for (int r = 0; r < Rows; ++r)
      TUNE_UNROLL for (int c = 0; c < 2; ++c) values[r][c] = in_order(stage(r, c));
  };
  for_each([&](int r, int c) { return to_float(sums[r][c]); });
  for_each([&](int r, int c) { return values[r][c] * group.scale[c]; });
  for_each([&](int r, int c) { return fma(values[r][c], splat(x[r].scale), totals[r][c]); });
  for_each([&](int r, int c) { return fma(group.offset[c], splat(x[r].template sum_of_span<Span>(span)), values[r][c]); });
  TUNE_UNROLL for (int r = 0; r < Rows; ++r) totals[r][0] = values[r][0], totals[r][1] = values[r][1];
}

// Adds one chunk to a tile's totals. `groups` has the scales of each of its spans.
template <int Rows, class Codes>
TUNE_INLINE void multiply_chunk(const GroupedActivations* x, const Codes& codes, const Byte* w, const GroupScales* groups,
                                RowSums* totals) {
  constexpr int kSpanSteps = Codes::kSpan / 4;
  // Where products come as 16-bit pairs, so many steps of them can be added up before they might overflow.
  constexpr bool kInPairs = kHasPairProducts && Codes::kMost < 128;
  constexpr int kRunSteps = kInPairs ? lesser(kSpanSteps, 128 / (Codes::kMost + 1)) : kSpanSteps;
  TUNE_UNROLL for (int span = 0; span < kGroupedSteps / kSpanSteps; ++span) {
    Ints sums[Rows][2] = {};
    TUNE_UNROLL for (int run = 0; run < kSpanSteps; run += kRunSteps) {
      Ints own[Rows][2] = {};
      TUNE_UNROLL for (int i = 0; i < kRunSteps; ++i) {
        const int step = span * kSpanSteps + run + i;
        const Words left = codes.step(w, step), right = codes.step(w + kVecBytes, step);
        TUNE_UNROLL for (int r = 0; r < Rows; ++r) {
          const Words four = splat_word(load<uint32_t>(x[r].values + 4 * step));
          TUNE_UNROLL for (int c = 0; c < 2; ++c) {
            if constexpr (kInPairs) add_pair_products(own[r][c], c ? right : left, four, i == 0);
            else own[r][c] = dot_int8(c ? right : left, four, own[r][c]);
          }
        }
      }
      TUNE_UNROLL for (int r = 0; r < Rows; ++r)
        TUNE_UNROLL for (int c = 0; c < 2; ++c) sums[r][c] += kInPairs ? in_order(add_up_pairs(own[r][c])) : own[r][c];
    }
    add_span<Codes::kSpan, Rows>(totals, sums, x, span, groups[span]);
  }
}

// The index of a chunk's first group, among those of its block or slice.
struct GroupOfChunk {
  explicit GroupOfChunk(int group_size) : shift(__builtin_ctz(group_size)) {}
  TUNE_INLINE int operator()(int chunk) const { return chunk * kGroupedChunkInputs >> shift; }

  int shift;
};

// Adds the products of a few rows with whole panels of packed codes to `totals`, a chunk of each panel in turn.
template <int Rows, class Codes>
__attribute__((noinline)) void multiply_packed(const GroupedActivations* x, const Panels& panels, const Codes given,
                                               const Streams streams, StreamSums* totals) {
  constexpr int kBlockChunks = kBlockInputs / kGroupedChunkInputs, kChunkBytes = Codes::kBits * kStepBytes;
  const Codes codes = given;
  const Header header(panels.matrix.quantization);
  const GroupOfChunk group_of(panels.matrix.quantization.group_size);
  GroupScales groups[Streams::kMost][kMaxBlockGroups];
  const Byte* first = streams.first;
  for (int left = panels.chunks; left > 0; left -= kBlockChunks) {
    for (int s = 0; s < streams.count; ++s) {
      const Byte* w = first + s * streams.stride;
      for (size_t i = 0; i < panels.header_bytes; i += kLineBytes) prefetch_near(w + i + Streams::kBytesAhead);
      header.read(w, Codes::kShift, groups[s]);
    }
    first += panels.header_bytes;
    const int chunks = lesser(left, kBlockChunks);
    for (int chunk = 0; chunk < chunks; ++chunk, x += Rows, first += kChunkBytes) {
      const Byte* w = first;
      _Pragma("GCC unroll 1") for (int s = 0; s < streams.count; ++s, w += streams.stride) {
        Streams::request_beyond<kChunkBytes>(w);
        multiply_chunk<Rows>(opaque(x), codes, w, groups[s] + group_of(chunk), totals[s]);
      }
    }
  }
}

// The product for a few rows.
struct GroupedStreams {
  using Activations = GroupedActivations;
  static constexpr int kRows = 4;

  static constexpr int most_panels(int) { return Streams::kMost; }

  template <int Rows>
  static TUNE_INLINE void multiply(const Activations* x, const Panels& panels, const Streams& streams, StreamSums* totals) {
    with_codes(panels.matrix.quantization, [&](const auto& codes) { multiply_packed<Rows>(x, panels, codes, streams, totals); });
  }
};

// A slice's codes as operands, and its scales as floats.
struct UnpackedSlice {
  Words operands[kUnpackedInputs / kGroupedChunkInputs][kGroupedSteps][2];
  GroupScales groups[kUnpackedInputs / 16];
};

template <class Codes>
__attribute__((noinline)) void unpack_slice(const Panels& panels, const Codes given, const Slice& slice, UnpackedSlice& to) {
  const Codes codes = given;
  const Header header(panels.matrix.quantization);
  const GroupOfChunk group_of(panels.matrix.quantization.group_size);
  const Byte* w = slice.data;
  for (int chunk = 0; chunk < slice.chunks; ++chunk, w += Codes::kBits * kStepBytes) {
    if (chunk * kGroupedChunkInputs % kBlockInputs == 0) {
      header.read(w, Codes::kShift, to.groups + group_of(chunk));
      w += panels.header_bytes;
    }
    TUNE_UNROLL for (int c = 0; c < 2; ++c) {
      Words steps[kGroupedSteps];
      TUNE_UNROLL for (int step = 0; step < kGroupedSteps; ++step) steps[step] = codes.step(w + c * kVecBytes, step);
      TUNE_UNROLL for (int step = 0; step < kGroupedSteps; ++step) to.operands[chunk][step][c] = steps[step];
    }
  }
}

template <int Rows, class Codes>
__attribute__((noinline)) void multiply_unpacked(const GroupedActivations* x, const UnpackedSlice& w, int chunks,
                                                 GroupOfChunk group_of, RowSums* totals, ChunksAhead ahead) {
  _Pragma("GCC unroll 1") for (int chunk = 0; chunk < chunks; ++chunk, x += Rows) {
    ahead.chunk(nullptr);
    // With 16 registers, the float totals must stay in memory, or the weights would be loaded anew for each row.
    if constexpr (kFewRegisters) totals = opaque(totals);
    multiply_chunk<Rows>(x, Codes{}, reinterpret_cast<const Byte*>(w.operands[chunk]), w.groups + group_of(chunk), totals);
  }
}

// AMX takes `Halves` whole registers of rows, as in plain.h. The vectors scale one span's sums while it works on the next.
template <int Halves, int Span>
__attribute__((noinline)) void multiply_unpacked_on_amx(const GroupedActivations* x, int rows, const UnpackedSlice& w, int chunks,
                                                        GroupOfChunk group_of, RowSums* totals, ChunksAhead ahead) {
  constexpr int kSpans = kGroupedChunkInputs / Span;  // in a chunk
  Ints sums[Halves * kAmxRows][2];
  for (int i = 0; i <= chunks * kSpans; ++i) {
    const bool has_more = i < chunks * kSpans;
    if (has_more) {
      const int chunk = i / kSpans, span = i % kSpans;
      if (span == 0) ahead.chunk(nullptr);
      amx_load<6>(&w.operands[chunk][span * Span / 4][0], kStepBytes);
      amx_load<7>(&w.operands[chunk][span * Span / 4][1], kStepBytes);
      for_each_constant<2 * Halves>([&]<int I>(Constant<I>) {
        if constexpr (I % 2 == 0) amx_load<4 + I / 2>(x[chunk * rows + I / 2 * kAmxRows].values + span * Span, sizeof *x);
        amx_clear<I>();
        amx_dot_int8<I, 4 + I / 2, 6 + I % 2>();
      });
    }
    if (i > 0) {
      const int chunk = (i - 1) / kSpans, span = (i - 1) % kSpans;
      const GroupScales group = w.groups[group_of(chunk) + span];
      for (int r = 0; r < rows; ++r) add_span<Span, 1>(totals + r, sums + r, x + chunk * rows + r, span, group);
    }
    if (has_more)
      for_each_constant<2 * Halves>([&]<int I>(Constant<I>) { amx_store<I>(sums[I / 2 * kAmxRows] + I % 2, sizeof *sums); });
  }
}

// The product for many rows.
template <bool Amx>
class GroupedProduct {
 public:
  using Activations = GroupedActivations;
  static constexpr int kRows = Amx ? kAmxTileRows : kHasPairProducts && kFewRegisters ? kTileRows : kInt8TileRows;
  static constexpr int kSliceMultiple = kBlockInputs / kGroupedChunkInputs;
  static int slices(const Panels& panels, int) { return ceil_div(panels.matrix.inputs, kUnpackedInputs); }

  GroupedProduct(const Panels& panels, int rows)
      : panels_(panels), format_(panels.matrix.quantization), shape_(lesser(rows, kAmxRows), lesser(format_.group_size, 32)) {}

  void open(const Slice& slice) {
    with_codes(format_, [&](const auto& codes) { unpack_slice(panels_, codes, slice, unpacked_); });
  }

  void multiply(const Slice& slice, int tile, const Activations* x, int rows, RowSums* totals, bool is_first) const {
    for (int r = 0; is_first && r < rows; ++r) totals[r][0] = totals[r][1] = Vec{};
    const GroupOfChunk group_of(format_.group_size);
    const size_t stride = ceil_div(int(panels_.chunk_bytes + panels_.header_bytes / kSliceMultiple), slice.tiles);
    const ChunksAhead ahead{slice.next + tile * stride * slice.chunks, stride};
    with_codes(format_, [&]<class Codes>(const Codes&) {
      if constexpr (Amx) {
        with_constant<2>(ceil_div(rows, kAmxRows), [&]<int Halves>(Constant<Halves>) {
          multiply_unpacked_on_amx<Halves, Codes::kSpan>(x, rows, unpacked_, slice.chunks, group_of, totals, ahead);
        });
      } else {
        using Unpacked = UnpackedCodes<kHasPairProducts ? Codes::kMost : 255, Codes::kSpan>;
        with_constant<kRows>(rows, [&]<int Rows>(Constant<Rows>) {
          multiply_unpacked<Rows, Unpacked>(x, unpacked_, slice.chunks, group_of, totals, ahead);
        });
      }
    });
  }

 private:
  const Panels& panels_;
  const Quantization& format_;
  const AmxShape<Amx> shape_;
  UnpackedSlice unpacked_;
};

}  // namespace
}  // namespace tune
