// Activations times a packed matrix, with the bias and the gated activation fused in.
//
// Rows are first staged into tiles, [chunk][row], already converted or quantized. Each task then
// multiplies a band of tiles with a few panels, a slice of the inputs at a time so that both stay in
// cache. Sums carry over from slice to slice, so slicing does not change them.
//
// The innermost work belongs to a product, of which plain.h, compact.h, grouped.h and fp8.h each have one:
//
//   Activations              one staged chunk of one row
//   kRows                    the most rows in a tile
//   slices(panels, tiles)    how many slices a panel has; each is a multiple of kSliceMultiple chunks
//   open(slice)              is called once for a slice, and then
//   multiply(slice, ...)     for each tile
//
// Some formats have another product for a few rows, which reads whole panels as streams.h describes:
//
//   kRows                    with more rows than this, it pays to unpack a slice first
//   most_panels(rows)        how many it reads side by side
//   multiply<Rows>(...)      takes totals that are zero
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

// The rows that a product reads or writes: those of a view, or some that are picked from it.
template <class Float>
struct PickedRows {
  Float* row(int index) const { return data + (picked ? picked[index] : index) * stride; }

  Float* data;
  int64_t stride;
  const int32_t* picked = nullptr;
};

// The product of some rows with one run of a matrix: how it is cut into tasks, and what each task does.
//
// All tiles must be staged before any task is computed. The constructor sets the methods for the matrix's format, so
// that products of any formats can share the threads.
class Matmul {
 public:
  // `peers` is how many products like it run at the same time, itself included.
  Matmul(const Matrix& matrix, PickedRows<const float> x, PickedRows<float> out, int rows, int threads, int peers)
      : panels_(panels_of(matrix)), x_(x), out_(out) {
    const Dtype dtype = matrix.dtype;
    if (dtype == Dtype::grouped && rows <= GroupedStreams::kRows) plan_streams<GroupedStreams>(rows, threads, peers);
    else if (dtype == Dtype::compact && rows <= CompactStreams::kRows) plan_streams<CompactStreams>(rows, threads, peers);
    // With more registers come wider vectors, for which one stream of int8 has been measured and several have not.
    else if (dtype == Dtype::int8 && rows <= Int8Streams::kRows && kFewRegisters) plan_streams<Int8Streams>(rows, threads, peers);
    else with_product(dtype, rows, [&]<class Product>(Product*) { plan_bands<Product>(rows, threads, peers); });
  }

  size_t staged_bytes() const { return staged_bytes_; }
  void stage_in(Byte* memory) { staged_ = memory; }
  int tiles() const { return tiles_.parts; }
  int tasks() const { return tasks_; }
  void stage(int tile) const { (this->*stage_)(tile); }
  void compute(int task) const { (this->*compute_)(task); }

 private:
  // Calls body with a null pointer to the product for a matrix. Sums of integers are exact, so their products may
  // depend on the number of rows. A product of floats must always be the same.
  template <class Body>
  static TUNE_INLINE void with_product(Dtype dtype, int rows, const Body& body) {
    const auto use = [&]<class Product>() { body(static_cast<Product*>(nullptr)); };
    if constexpr (kHasAmx) {
      if (rows > kInt8TileRows && dtype == Dtype::int8) return use.template operator()<PlainProduct<Int8, true>>();
      if (rows > kInt8TileRows && dtype == Dtype::grouped) return use.template operator()<GroupedProduct<true>>();
    }
    if (dtype == Dtype::grouped) return use.template operator()<GroupedProduct<false>>();
    if (dtype == Dtype::compact) return use.template operator()<CompactProduct>();
    if (dtype == Dtype::fp8) return use.template operator()<Fp8Product>();
    with_plain_format(dtype, [&]<class Format>(Format) { use.template operator()<PlainProduct<Format, kOnAmx<Format>>>(); });
  }

  template <class Activations, int MaxRows>
  void plan_tiles(int rows) {
    tiles_ = {rows, ceil_div(rows, MaxRows)};
    const size_t bytes = sizeof(Activations) * (size_t(rows) * panels_.chunks + kAmxRows);
    staged_bytes_ = bytes + -bytes % kLineBytes;
    stage_ = &Matmul::stage_tile<Activations, MaxRows>;
  }

  template <class Product>
  void plan_bands(int rows, int threads, int peers) {
    plan_tiles<typename Product::Activations, Product::kRows>(rows);
    // Given enough rows, each thread keeps to its own, which then stay in its cache from op to op.
    const int sharers = peers == 1 && rows >= kOwnRows * threads ? threads : 1;
    bands_ = {tiles(), round_up(ceil_div(tiles(), kBandRows / Product::kRows), sharers)};
    slices_ = {ceil_div(panels_.chunks, Product::kSliceMultiple), Product::slices(panels_, tiles())};
    const int task_panels = lesser(kTaskPanels, greater(1, peers * panels_.count * bands_.parts / (16 * threads)));
    groups_ = {panels_.count, ceil_div(panels_.count, task_panels)};
    tasks_ = bands_.parts * groups_.parts;
    compute_ = &Matmul::compute_band<Product>;
  }

  template <class Product>
  void plan_streams(int rows, int threads, int peers) {
    plan_tiles<typename Product::Activations, Product::kRows>(rows);
    tasks_ = greater(ceil_div(panels_.count, Product::most_panels(rows)), lesser(panels_.count, ceil_div(4 * threads, peers)));
    compute_ = &Matmul::compute_streams<Product>;
  }

  // Returns the tile that begins with this row. The staged rows are [tile][chunk][row].
  template <class Activations>
  Activations* tile_at(int row) const { return reinterpret_cast<Activations*>(staged_) + size_t(row) * panels_.chunks; }

  template <class Activations, int MaxRows>
  void stage_tile(int tile) const {
    constexpr int kInputs = Activations::kInputs;
    const Matrix& matrix = panels_.matrix;
    const int first = tiles_.begin(tile), rows = tiles_.begin(tile + 1) - first;
    const bool is_evenly_spaced = !x_.picked || rows == 1;
    Activations* to = tile_at<Activations>(first);
    const float* x[MaxRows];
    for (int r = 0; r < rows; ++r) x[r] = x_.row(first + r);
    float gathered[MaxRows][kInputs];
    int i = 0;
    for (; !matrix.columns && i + kInputs <= matrix.inputs; i += kInputs, to += rows) {
      for (int r = 0; r < rows; ++r) {
        for (int j = 0; j < kInputs; j += kLineBytes / sizeof(float)) __builtin_prefetch(x[r] + i + j + 128);
        __builtin_prefetch(to + r + 32, 1);
        if (!is_evenly_spaced) TUNE_UNROLL for (int j = 0; j < kInputs; j += kLanes) store(gathered[r] + j, load(x[r] + i + j));
      }
      Activations::fill(to, rows, is_evenly_spaced ? x[0] + i : gathered[0], is_evenly_spaced ? x_.stride : kInputs);
    }
    // What is left is a short last chunk, or inputs that are stored in another order.
    for (; i < matrix.inputs; i += kInputs, to += rows) {
      for (int j = 0; j < kInputs; ++j) {
        const int column = i + j >= matrix.inputs ? -1 : matrix.columns ? matrix.columns[i + j] : i + j;
        for (int r = 0; r < rows; ++r) gathered[r][j] = column < 0 ? 0 : x[r][column];
      }
      Activations::fill(to, rows, gathered[0], kInputs);
    }
  }

  // Multiplies a band of tiles with a group of panels.
  template <class Product>
  void compute_band(int task) const {
    constexpr int kRows = Product::kRows, kBandTiles = kBandRows / kRows;
    const auto first_chunk = [&](int slice) { return lesser(slices_.begin(slice) * Product::kSliceMultiple, panels_.chunks); };
    const int band = task / groups_.parts, group = task % groups_.parts;
    const int first_tile = bands_.begin(band), tiles = bands_.begin(band + 1) - first_tile;
    const int first_panel = groups_.begin(group), end_panel = groups_.begin(group + 1);
    int starts[kBandTiles + 1];
    for (int t = 0; t <= tiles; ++t) starts[t] = tiles_.begin(first_tile + t);
    RowSums totals[kTaskPanels][kBandTiles * kRows];
    Product product(panels_, tiles_.total);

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
          if (is_last) request_outputs(panel, starts[t], rows);
          product.multiply(slice, t, tile_at<typename Product::Activations>(starts[t]) + chunk * rows, rows, sums, index == 0);
          if (is_last) finish(panel, starts[t], rows, sums);
        }
      }
    }
  }

  // A task takes a panel from each of several parts of the matrix, and the next task takes the panels that follow those.
  template <class Product>
  void compute_streams(int task) const {
    const int rows = tiles_.total;
    const Streams streams{panels_.at(task), tasks_ * panels_.bytes, ceil_div(panels_.count - task, tasks_)};
    StreamSums totals[Streams::kMost];
    for (int s = 0; s < streams.count; ++s)
      for (int r = 0; r < rows; ++r) totals[s][r][0] = totals[s][r][1] = Vec{};
    with_constant<Product::kRows>(rows, [&]<int Rows>(Constant<Rows>) {
      Product::template multiply<Rows>(tile_at<typename Product::Activations>(0), panels_, streams, totals);
    });
    for (int s = 0; s < streams.count; ++s) finish(task + s * tasks_, 0, rows, totals[s]);
  }

  // Otherwise the stores of `finish` would wait for these lines, which lie too far apart for the hardware to foresee.
  void request_outputs(int panel, int first_row, int rows) const {
    for (int r = 0; r < rows; ++r) {
      const float* out = out_.row(first_row + r) + panel * panels_.width;
      for (int i = 0; i < panels_.width; i += kLineBytes / sizeof(float)) __builtin_prefetch(out + i, 1, 3);
    }
  }

  void finish(int panel, int first_row, int rows, const RowSums* sums) const {
    const Matrix& matrix = panels_.matrix;
    const Trailer& trailer = panels_.trailer(panel);
    const PickedRows<float> all = out_;
    const int first = panel * panels_.width, count = lesser(panels_.width, matrix.outputs - first);
    for (int r = 0; r < rows; ++r) {
      float* out = all.row(first_row + r) + first;
      Vec values[2];
      TUNE_UNROLL for (int c = 0; c < 2; ++c) values[c] = fma(sums[r][c], load(trailer.scale[c]), load(trailer.bias[c]));
      if (matrix.gated) values[0] = silu(values[0]) * values[1];
      TUNE_UNROLL for (int c = 0; c < 2; ++c) {
        if (matrix.is_up) values[c] *= silu(load_first(out + c * kLanes, count - c * kLanes));
        store_first(out + c * kLanes, values[c], count - c * kLanes);
      }
    }
  }

  const Panels panels_;
  const PickedRows<const float> x_;
  const PickedRows<float> out_;
  Split tiles_;     // of rows
  Split bands_{};   // of tiles
  Split slices_{};  // of chunks, in multiples
  Split groups_{};  // of panels
  int tasks_;
  size_t staged_bytes_;
  Byte* staged_ = nullptr;
  void (Matmul::*stage_)(int) const;
  void (Matmul::*compute_)(int) const;
};

}  // namespace
}  // namespace tune
