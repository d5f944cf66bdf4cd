// Activations times a packed matrix, with the bias and the gated activation fused in.
//
// Rows are first staged into tiles, [chunk][row][one cache line], already converted or quantized.
// Each task then multiplies a band of tiles with a few panels, a slice of the inputs at a time so
// that both stay in cache. Sums carry over from slice to slice, so slicing does not change them.
#pragma once

#include "tile.h"

namespace tune {
namespace {

constexpr int kBandRows = 192;
constexpr int kOwnRows = 60;
constexpr int kTaskPanels = 64 / kLanes;
constexpr int kSliceBytes = 48 << 10;

// `total` items divided into `parts` runs whose lengths differ by at most one.
struct Split {
  int begin(int part) const { return int(int64_t(total) * part / parts); }

  int total, parts;
};

// One call of linear: how it is cut into tasks, and what each task does.
template <class Format, bool Amx>
class Matmul {
  static constexpr int kRows = Amx ? kAmxTileRows : kQuantized<Format> ? kInt8TileRows : kTileRows;
  static constexpr int kBandTiles = kBandRows / kRows;

 public:
  Matmul(const Linear& op, int rows, Pool& pool)
      : op_(op), panels_(op.matrix), tiles_{rows, ceil_div(rows, kRows)} {
    staged_ = reinterpret_cast<Staged<Format>*>(pool.scratch(sizeof(Staged<Format>) * (rows * panels_.chunks + kAmxRows)));
    // Given enough rows, each thread keeps to its own, which then stay in its cache from op to op.
    const int sharers = rows >= kOwnRows * pool.threads() ? pool.threads() : 1;
    bands_ = {tiles_.parts, round_up(ceil_div(tiles_.parts, kBandTiles), sharers)};
    // A single tile reads each weight once, so there is nothing to keep in cache.
    slices_ = {panels_.chunks, tiles_.parts == 1 ? 1 : ceil_div(int(panels_.bytes), kSliceBytes)};
    const int task_panels = lesser(kTaskPanels, greater(1, panels_.count * bands_.parts / (16 * pool.threads())));
    groups_ = {panels_.count, ceil_div(panels_.count, task_panels)};
  }

  void run(Pool& pool) const {
    pool.run(tiles_.parts, [&](int tile) { stage(tile); });
    pool.run(bands_.parts * groups_.parts, [&](int task) { compute(task / groups_.parts, task % groups_.parts); });
  }

 private:
  void stage(int tile) const {
    const int first = tiles_.begin(tile), rows = tiles_.begin(tile + 1) - first, inputs = op_.matrix.inputs;
    Staged<Format>* to = staged_ + size_t(first) * panels_.chunks;
    constexpr int kInputs = kChunkInputs<Format>;
    const float* x = op_.x + size_t(first) * inputs;
    int i = 0;
    for (; i + kInputs <= inputs; i += kInputs, to += rows) {
      for (int r = 0; r < rows; ++r) {
        for (int j = 0; j < kInputs; j += kLineBytes / sizeof(float)) __builtin_prefetch(x + r * inputs + i + j + 128);
        __builtin_prefetch(to + r + 32, 1);
      }
      Staged<Format>::fill(to, rows, x + i, inputs);
    }
    if (i == inputs) return;
    float padded[kRows][kInputs] = {};
    for (int r = 0; r < rows; ++r) std::memcpy(padded[r], x + r * inputs + i, (inputs - i) * sizeof(float));
    Staged<Format>::fill(to, rows, padded[0], kInputs);
  }

  void compute(int band, int group) const {
    const int first_tile = bands_.begin(band), tiles = bands_.begin(band + 1) - first_tile;
    const int first_panel = groups_.begin(group), end_panel = groups_.begin(group + 1);
    int starts[kBandTiles + 1];
    for (int t = 0; t <= tiles; ++t) starts[t] = tiles_.begin(first_tile + t);
    RowSums totals[kTaskPanels][kBandTiles * kRows];
    const AmxShape<Amx> shape(lesser(tiles_.total, kAmxRows), kLineBytes);

    for (int slice = 0; slice < slices_.parts; ++slice) {
      const int chunk = slices_.begin(slice), chunks = slices_.begin(slice + 1) - chunk;
      const bool last_slice = slice + 1 == slices_.parts;
      for (int panel = first_panel; panel < end_panel; ++panel) {
        const Byte* w = panels_.at(panel, chunk);
        const Byte* next = panel + 1 < end_panel ? panels_.at(panel + 1, chunk)
                           : last_slice          ? panels_.at(end_panel)
                                                 : panels_.at(first_panel, chunk + chunks);
        const size_t stride = ceil_div(kStepBytes, tiles);
        for (int t = 0; t < tiles; ++t) {
          const int rows = starts[t + 1] - starts[t];
          const Staged<Format>* x = staged_ + size_t(starts[t]) * panels_.chunks + chunk * rows;
          RowSums* sums = totals[panel - first_panel] + t * kRows;
          const SliceAhead ahead{next + t * stride * chunks * kChunkSteps<Format>, stride};
          if (last_slice) request_outputs(panel, starts[t], rows);
          if constexpr (Amx) {
            with_constant<2>(ceil_div(rows, kAmxRows), [&]<int Halves>(Constant<Halves>) {
              if (tiles == 1) multiply_on_amx<Halves>(x, rows, w, chunks, sums, slice == 0, StreamAhead{});
              else multiply_on_amx<Halves>(x, rows, w, chunks, sums, slice == 0, ahead);
            });
            for (int r = 0; last_slice && r < rows; r += 4)
              with_constant<4>(lesser(4, rows - r), [&]<int Rows>(Constant<Rows>) { finish<Rows>(panel, starts[t] + r, sums + r); });
          } else {
            with_constant<kRows>(rows, [&]<int Rows>(Constant<Rows>) {
              if (slice == 0) TUNE_UNROLL for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = Vec{};
              if (tiles == 1) multiply<Rows>(x, w, chunks, sums, StreamAhead{});
              else multiply<Rows>(x, w, chunks, sums, ahead);
              if (last_slice) finish<Rows>(panel, starts[t], sums);
            });
          }
        }
      }
    }
  }

  // Otherwise the stores of `finish` would wait for these lines, which lie too far apart for the hardware to foresee.
  void request_outputs(int panel, int first_row, int rows) const {
    const float* out = op_.out + size_t(first_row) * op_.matrix.outputs + panel * panels_.width;
    for (int r = 0; r < rows; ++r, out += op_.matrix.outputs)
      for (int i = 0; i < panels_.width; i += kLineBytes / sizeof(float)) __builtin_prefetch(out + i, 1, 3);
  }

  template <int Rows>
  void finish(int panel, int first_row, RowSums* sums) const {
    const Trailer& trailer = panels_.trailer(panel);
    const int outputs = op_.matrix.outputs, first = panel * panels_.width, count = lesser(panels_.width, outputs - first);
    Vec left[Rows], right[Rows];
    TUNE_UNROLL for (int r = 0; r < Rows; ++r) {
      left[r] = fma(sums[r][0], load(trailer.scale[0]), load(trailer.bias[0]));
      right[r] = fma(sums[r][1], load(trailer.scale[1]), load(trailer.bias[1]));
    }
    if (op_.matrix.gated) TUNE_UNROLL for (int r = 0; r < Rows; ++r) left[r] = silu(left[r]) * right[r];
    float* out = op_.out + size_t(first_row) * outputs + first;
    if (count % kLanes == 0) {
      TUNE_UNROLL for (int r = 0; r < Rows; ++r) store(out + r * outputs, left[r]);
      if (count > kLanes) TUNE_UNROLL for (int r = 0; r < Rows; ++r) store(out + r * outputs + kLanes, right[r]);
      return;
    }
    TUNE_UNROLL for (int r = 0; r < Rows; ++r) sums[r][0] = left[r], sums[r][1] = right[r];
    for (int r = 0; r < Rows; ++r) std::memcpy(out + r * outputs, sums[r], count * sizeof(float));
  }

  const Linear& op_;
  const Panels<Format> panels_;
  Split tiles_;   // of rows
  Split bands_;   // of tiles
  Split slices_;  // of chunks
  Split groups_;  // of panels
  Staged<Format>* staged_;
};

void linear(const Linear& op, int rows, Pool& pool) {
  with_format(op.matrix.dtype, [&]<class Format>(Format) {
    // Sums of integers are exact, so int8 may use AMX or vectors. bfloat16 must always use the same.
    if constexpr (kHasAmx && kQuantized<Format>)
      if (rows > kInt8TileRows) return Matmul<Format, true>(op, rows, pool).run(pool);
    Matmul<Format, kOnAmx<Format>>(op, rows, pool).run(pool);
  });
}

}  // namespace
}  // namespace tune
