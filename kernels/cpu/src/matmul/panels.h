// The packed layout that all weights share.
//
// A matrix is a sequence of panels, each two vectors of outputs wide, that a matmul reads from the
// first byte to the last:
//
//   panel = a block for each 256 inputs, then a Trailer
//   block = a header with the scales of its groups, if the format has any; then its chunks
//   chunk = [cell of column 0, cell of column 1], for as many inputs as one row stages at a time
//
// In a gated matrix column 0 is the gate and column 1 is up, for the same outputs. Inputs are padded
// to whole chunks, so a panel's last block may be short.
#pragma once

#include "vec.h"

namespace tune {
namespace {

constexpr int kStepBytes = 2 * kVecBytes;  // a cell of each column

using RowSums = Vec[2];  // one row's sums for a panel

// What follows a panel's weights, for each of its outputs.
struct Trailer {
  float scale[2][kLanes];
  float bias[2][kLanes];
};

// The sizes and addresses of a packed matrix's panels.
struct Panels {
  Panels(const Matrix& m, int inputs_in_a_chunk, int bits, int bytes_of_a_header = 0)
      : matrix(m),
        width(m.gated ? kLanes : 2 * kLanes),
        count(ceil_div(m.outputs, width)),
        chunk_inputs(inputs_in_a_chunk),
        chunks(ceil_div(m.inputs, chunk_inputs)),
        chunk_bytes(2 * kLanes * chunk_inputs * bits / 8),
        header_bytes(bytes_of_a_header),
        bytes(ceil_div(m.inputs, kBlockInputs) * header_bytes + chunks * chunk_bytes + sizeof(Trailer)) {}

  // Where a read from this chunk on begins. In a format with headers, the chunk must be the first of its block.
  Byte* at(int panel, int chunk = 0) const {
    return matrix.data + panel * bytes + chunk * chunk_inputs / kBlockInputs * header_bytes + chunk * chunk_bytes;
  }
  Byte* header(int panel, int input) const { return at(panel, input / kBlockInputs * kBlockInputs / chunk_inputs); }
  Byte* codes(int panel, int input) const { return at(panel, input / chunk_inputs) + header_bytes; }
  Trailer& trailer(int panel) const { return *reinterpret_cast<Trailer*>(at(panel + 1) - sizeof(Trailer)); }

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
  int chunk_inputs;
  int chunks;
  size_t chunk_bytes;
  size_t header_bytes;
  size_t bytes;  // of a panel
};

// Some chunks of one panel, which a task multiplies with each tile of its rows in turn.
struct Slice {
  const Byte* data;
  int chunks;
  int tiles;
  const Byte* next;  // the slice that the task takes after it
};

}  // namespace
}  // namespace tune
