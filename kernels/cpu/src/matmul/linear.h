// Activations times a packed matrix, with the bias and the gated activation fused in.
//
// Rows are first staged into tiles, [chunk][row], already converted or quantized. Each task then
// multiplies a band of tiles with a few panels, a slice of the inputs at a time so that both stay in
// cache. Sums carry over from slice to slice, so slicing does not change them.
//
// The innermost work belongs to a product, of which plain.h, grouped.h and fp8.h each have one:
//
//   Activations              one staged chunk of one row
//   kRows                    the most rows in a tile
//   panels_of(matrix)        the layout
//   slices(panels, tiles)    how many slices a panel has; each is a multiple of kSliceMultiple chunks
//   open(slice)              is called once for a slice, and then
//   multiply(slice, ...)     for each tile
#pragma once

#include "pack.h"

namespace tune {
namespace {

constexpr int kBandRows = 192;
constexpr int kOwnRows = 60;
constexpr int kTaskPanels = 64 / kLanes;

// `total` items divided into `parts` runs whose lengths differ by at most one.
struct Split {
  int begin(int part) const { return int(int64_t(total) * part / parts); }

  int total, parts;
};

// Where a matrix's results go: its part of the rows of a linear layer's output.
struct Outputs {
  // Otherwise the stores of `finish` would wait for these lines, which lie too far apart for the hardware to foresee.
  void request(int panel, int first_row, int rows) const {
    const float* out = data + size_t(first_row) * stride + panel * panels.width;
    for (int r = 0; r < rows; ++r, out += stride)
      for (int i = 0; i < panels.width; i += kLineBytes / sizeof(float)) __builtin_prefetch(out + i, 1, 3);
  }

  void finish(int panel, int first_row, int rows, const RowSums* sums) const {
    const Matrix& matrix = panels.matrix;
    const Trailer& trailer = panels.trailer(panel);
    const int first = panel * panels.width, count = lesser(panels.width, matrix.outputs - first);
    float* out = data + size_t(first_row) * stride + first;
    for (int r = 0; r < rows; ++r, out += stride) {
      Vec values[2];
      TUNE_UNROLL for (int c = 0; c < 2; ++c) values[c] = fma(sums[r][c], load(trailer.scale[c]), load(trailer.bias[c]));
      if (matrix.gated) values[0] = silu(values[0]) * values[1];
      TUNE_UNROLL for (int c = 0; c < 2; ++c) {
        if (matrix.is_up) values[c] *= silu(load_first(out + c * kLanes, count - c * kLanes));
        store_first(out + c * kLanes, values[c], count - c * kLanes);
      }
    }
  }

  const Panels& panels;
  float* data;
  size_t stride;
};

// The rows of a product, in tiles of at most MaxRows: [tile][chunk][row].
template <class Activations, int MaxRows>
class StagedRows {
 public:
  StagedRows(const Panels& panels, const float* x, int rows, Pool& pool)
      : tiles{rows, ceil_div(rows, MaxRows)},
        panels_(panels),
        data_(reinterpret_cast<Activations*>(pool.scratch(sizeof(Activations) * (size_t(rows) * panels.chunks + kAmxRows)))) {
    pool.run(tiles.parts, [&](int tile) { stage(x, tile); });
  }

  // Returns the tile that begins with this row.
  const Activations* tile_at(int row) const { return data_ + size_t(row) * panels_.chunks; }

  const Split tiles;  // of rows

 private:
  void stage(const float* all, int tile) const {
    const Matrix& matrix = panels_.matrix;
    const int first = tiles.begin(tile), rows = tiles.begin(tile + 1) - first, width = matrix.x_width();
    Activations* to = data_ + size_t(first) * panels_.chunks;
    constexpr int kInputs = Activations::kInputs;
    const float* x = all + size_t(first) * width;
    int i = 0;
    for (; !matrix.columns && i + kInputs <= width; i += kInputs, to += rows) {
      for (int r = 0; r < rows; ++r) {
        for (int j = 0; j < kInputs; j += kLineBytes / sizeof(float)) __builtin_prefetch(x + r * width + i + j + 128);
        __builtin_prefetch(to + r + 32, 1);
      }
      Activations::fill(to, rows, x + i, width);
    }
    // What is left is a short last chunk, or inputs that are stored in another order.
    for (; i < matrix.inputs; i += kInputs, to += rows) {
      float gathered[MaxRows][kInputs];
      for (int j = 0; j < kInputs; ++j) {
        const int column = i + j >= matrix.inputs ? -1 : matrix.columns ? matrix.columns[i + j] : i + j;
        for (int r = 0; r < rows; ++r) gathered[r][j] = column < 0 ? 0 : x[r * width + column];
      }
      Activations::fill(to, rows, gathered[0], kInputs);
    }
  }

  const Panels& panels_;
  Activations* data_;
};

// The product of some rows with one matrix: how it is cut into tasks, and what each task does.
template <class Product>
class Matmul {
  static constexpr int kRows = Product::kRows;
  static constexpr int kBandTiles = kBandRows / kRows;

 public:
  Matmul(const Matrix& matrix, const float* x, float* out, size_t out_stride, int rows, Pool& pool)
      : panels_(Product::panels_of(matrix)), outputs_{panels_, out, out_stride}, staged_(panels_, x, rows, pool) {
    const int tiles = staged_.tiles.parts;
    // Given enough rows, each thread keeps to its own, which then stay in its cache from op to op.
    const int sharers = rows >= kOwnRows * pool.threads() ? pool.threads() : 1;
    bands_ = {tiles, round_up(ceil_div(tiles, kBandTiles), sharers)};
    slices_ = {ceil_div(panels_.chunks, Product::kSliceMultiple), Product::slices(panels_, tiles)};
    const int task_panels = lesser(kTaskPanels, greater(1, panels_.count * bands_.parts / (16 * pool.threads())));
    groups_ = {panels_.count, ceil_div(panels_.count, task_panels)};
  }

  void run(Pool& pool) const {
    pool.run(bands_.parts * groups_.parts, [&](int task) { compute(task / groups_.parts, task % groups_.parts); });
  }

 private:
  int first_chunk(int slice) const { return lesser(slices_.begin(slice) * Product::kSliceMultiple, panels_.chunks); }

  void compute(int band, int group) const {
    const int first_tile = bands_.begin(band), tiles = bands_.begin(band + 1) - first_tile;
    const int first_panel = groups_.begin(group), end_panel = groups_.begin(group + 1);
    int starts[kBandTiles + 1];
    for (int t = 0; t <= tiles; ++t) starts[t] = staged_.tiles.begin(first_tile + t);
    RowSums totals[kTaskPanels][kBandTiles * kRows];
    Product product(panels_, staged_.tiles.total);

    for (int index = 0; index < slices_.parts; ++index) {
      const int chunk = first_chunk(index), chunks = first_chunk(index + 1) - chunk;
      const bool is_last = index + 1 == slices_.parts;
      for (int panel = first_panel; panel < end_panel; ++panel) {
        const Byte* next = panel + 1 < end_panel ? panels_.at(panel + 1, chunk)
                           : is_last             ? panels_.at(end_panel)
                                                 : panels_.at(first_panel, chunk + chunks);
        const Slice slice{panels_.at(panel, chunk), chunks, tiles, next};
        product.open(slice);
        for (int t = 0; t < tiles; ++t) {
          const int rows = starts[t + 1] - starts[t];
          RowSums* sums = totals[panel - first_panel] + t * kRows;
          if (is_last) outputs_.request(panel, starts[t], rows);
          product.multiply(slice, t, staged_.tile_at(starts[t]) + chunk * rows, rows, sums, index == 0);
          if (is_last) outputs_.finish(panel, starts[t], rows, sums);
        }
      }
    }
  }

  const Panels panels_;
  const Outputs outputs_;
  const StagedRows<typename Product::Activations, kRows> staged_;
  Split bands_;   // of tiles
  Split slices_;  // of chunks, in multiples
  Split groups_;  // of panels
};

// The product of at most kDirectRows rows with grouped weights. It is bound by memory, which a core reads faster as
// several streams than as one. So a task takes a panel from each of several parts of the matrix, and the next task
// takes the panels that follow those.
void multiply_as_streams(const Matrix& matrix, const float* x, float* out, size_t out_stride, int rows, Pool& pool) {
  const Panels panels = grouped_panels(matrix);
  const Outputs outputs{panels, out, out_stride};
  const StagedRows<GroupedActivations, kDirectRows> staged(panels, x, rows, pool);
  const int tasks = greater(ceil_div(panels.count, Streams::kMost), lesser(panels.count, 4 * pool.threads()));
  pool.run(tasks, [&](int task) {
    const Streams streams{panels.at(task), tasks * panels.bytes, ceil_div(panels.count - task, tasks)};
    RowSums totals[Streams::kMost][kDirectRows];
    for (int s = 0; s < streams.count; ++s)
      for (int r = 0; r < rows; ++r) totals[s][r][0] = totals[s][r][1] = Vec{};
    with_codes(matrix.quantization, [&](const auto& codes) {
      with_constant<kDirectRows>(rows, [&]<int Rows>(Constant<Rows>) {
        multiply_packed<Rows>(staged.tile_at(0), panels, codes, streams, totals);
      });
    });
    for (int s = 0; s < streams.count; ++s) outputs.finish(task + s * tasks, 0, rows, totals[s]);
  });
}

// Calls body with a null pointer to the product for a matrix. Sums of integers are exact, so their products may
// depend on the number of rows. A product of floats must always be the same.
template <class Body>
TUNE_INLINE void with_product(Dtype dtype, int rows, const Body& body) {
  const auto use = [&]<class Product>() { body(static_cast<Product*>(nullptr)); };
  if constexpr (kHasAmx) {
    if (rows > kInt8TileRows && dtype == Dtype::int8) return use.template operator()<PlainProduct<Int8, true>>();
    if (rows > kInt8TileRows && dtype == Dtype::grouped) return use.template operator()<GroupedProduct<true>>();
  }
  if (dtype == Dtype::grouped) return use.template operator()<GroupedProduct<false>>();
  if (dtype == Dtype::fp8) return use.template operator()<Fp8Product>();
  with_plain_format(dtype, [&]<class Format>(Format) { use.template operator()<PlainProduct<Format, kOnAmx<Format>>>(); });
}

void linear(const Linear& op, int rows, Pool& pool) {
  int width = 0;
  for (const Matrix* run = &op.matrix; run; run = run->next) width += run->is_up ? 0 : run->outputs;
  float* out = op.out;
  for (const Matrix* run = &op.matrix; run; run = run->next) {
    float* to = run->is_up ? op.out : out;
    if (run->dtype == Dtype::grouped && rows <= kDirectRows) {
      multiply_as_streams(*run, op.x, to, width, rows, pool);
    } else {
      with_product(run->dtype, rows, [&]<class Product>(Product*) {
        Matmul<Product>(*run, op.x, to, width, rows, pool).run(pool);
      });
    }
    out += run->outputs;
  }
}

}  // namespace
}  // namespace tune
