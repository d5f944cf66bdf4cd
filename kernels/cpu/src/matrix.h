// The packed layout of a weight: writing it at load, and reading rows back for the embedding.
//
// A matrix is a sequence of panels, each two vectors of outputs wide, that a matmul reads from the
// first byte to the last:
//
//   panel = [cell of column 0, cell of column 1] for each kDepth inputs, then a Trailer
//
// In a gated matrix column 0 is the gate and column 1 is up, for the same outputs. Inputs are padded
// with zeros to whole chunks, a chunk being the inputs whose activations fill a cache line.
#pragma once

#include "formats.h"
#include "vecmath.h"

namespace tune {
namespace {

// Symmetric 8-bit weights with one scale for each output.
struct Int8 {
  using Element = uint8_t;
  using Operand = Int8;
  static constexpr int kDepth = 4;
  static constexpr int place(int lane, int term) { return lane * 4 + term; }
  static TUNE_INLINE Vec read(const Element* from) {
    return to_float(__builtin_convertvector(load<Quarters>(from) ^ int8_t(kInt8Offset), Ints));
  }
  static TUNE_INLINE void write(Element* to, Vec x) {
    store(to, narrow(round_to_int(x) + kInt8Offset));
  }
};

template <class Format> constexpr bool kQuantized = Format::kDepth == Int8::kDepth;
template <class Format> constexpr int kChunkInputs = kLineBytes / sizeof(OperandOf<Format>);
template <class Format> constexpr int kChunkSteps = kChunkInputs<Format> / Format::kDepth;
constexpr int kStepBytes = 2 * kVecBytes;

template <class Body>
TUNE_INLINE void with_format(Dtype dtype, const Body& body) {
  if (dtype == Dtype::int8) return body(Int8{});
  with_float_format(dtype, body);
}

// What follows a panel's weights, for each of its outputs.
struct Trailer {
  float scale[2][kLanes];
  float bias[2][kLanes];
};

// The sizes and addresses of a packed matrix's panels.
template <class Format>
struct Panels {
  static constexpr size_t kChunkBytes = kChunkSteps<Format> * kStepBytes;

  explicit Panels(const Matrix& m)
      : matrix(m),
        width(m.gated ? kLanes : 2 * kLanes),
        count(ceil_div(m.outputs, width)),
        chunks(ceil_div(m.inputs, kChunkInputs<Format>)),
        bytes(chunks * kChunkBytes + sizeof(Trailer)) {}

  Byte* at(int panel, int chunk = 0) const { return matrix.data + panel * bytes + chunk * kChunkBytes; }
  Trailer& trailer(int panel) const { return *reinterpret_cast<Trailer*>(at(panel, chunks)); }

  struct Place {
    int panel, column, lane;
  };
  Place locate(int row) const {
    const int output = row % matrix.outputs;
    return {output / width, matrix.gated ? row / matrix.outputs : output % width / kLanes, output % kLanes};
  }

  const Matrix& matrix;
  int width;  // outputs of a panel
  int count;
  int chunks;
  size_t bytes;  // of a panel
};

size_t matrix_bytes(const Matrix& matrix) {
  size_t bytes = 0;
  with_format(matrix.dtype, [&]<class Format>(Format) {
    const Panels<Format> panels(matrix);
    bytes = panels.count * panels.bytes;
  });
  return bytes;
}

template <class Format, class Source>
void pack_row(const Pack& op, int row) {
  const Panels<Format> panels(op.matrix);
  const auto [panel, column, lane] = panels.locate(op.first_row + row);
  const auto* source = reinterpret_cast<const typename Source::Element*>(op.source + row * op.source_stride_bytes);
  const int inputs = op.matrix.inputs;
  float scale = 1;
  if constexpr (kQuantized<Format>) {
    Vec top{};
    for (int i = 0; i < inputs; i += kLanes) top = greater(top, magnitude(read_first<Source>(source + i, inputs - i)));
    scale = greater(max_of(top), 1e-30f) / 127;
  }
  for (int i = 0; i < panels.chunks * kChunkInputs<Format>; i += kLanes) {
    Vec terms = i < inputs ? read_first<Source>(source + i, inputs - i) : Vec{};
    if constexpr (kQuantized<Format>) terms /= scale;
    write_terms<Format>(panels.at(panel) + column * kVecBytes, 2, lane, i, terms);
  }
  panels.trailer(panel).scale[column][lane] = scale;
  panels.trailer(panel).bias[column][lane] = op.bias ? op.bias[row] : 0;
}

// The matrix's memory starts as zeros, which the lanes past the last output keep.
void pack(const Pack& op, int rows, Pool& pool) {
  constexpr int kRowsPerTask = 2 * kLanes;
  with_format(op.matrix.dtype, [&]<class Format>(Format) {
    with_float_format(op.source_dtype, [&]<class Source>(Source) {
      pool.run(ceil_div(rows, kRowsPerTask), [&](int task) {
        for (int row = task * kRowsPerTask; row < lesser(rows, (task + 1) * kRowsPerTask); ++row)
          pack_row<Format, Source>(op, row);
      });
    });
  });
}

// Reading from the packed form lets tied embeddings share their memory with the head.
void embed(const Embed& op, int rows, Pool& pool) {
  with_format(op.table.dtype, [&]<class Format>(Format) {
    const Panels<Format> panels(op.table);
    const int width = op.table.inputs;
    pool.run(rows, [&](int row) {
      const int index = op.token_ids[row] - op.first;
      if (index < 0 || index >= op.table.outputs) {
        std::memset(op.out + size_t(row) * width, 0, width * sizeof(float));
        return;
      }
      const auto [panel, column, lane] = panels.locate(index);
      const float scale = panels.trailer(panel).scale[column][lane];
      for (int i = 0; i < width; i += kLanes) {
        const Vec terms = read_terms<Format>(panels.at(panel) + column * kVecBytes, 2, lane, i);
        store_first(op.out + size_t(row) * width + i, terms * scale, width - i);
      }
    });
  });
}

}  // namespace
}  // namespace tune
