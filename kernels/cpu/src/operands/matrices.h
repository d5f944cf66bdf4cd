// Packed weights, and the operands of the ops that write and read them.
#pragma once

#include "common.h"

namespace tune {

constexpr int kMaxRank = 512;

// kernels/quantized/format.py explains these.
constexpr int kBlockInputs = 256;
enum class ScaleType { float32, float16, bfloat16, e8m0, e4m3, int8, uint6 };
enum class Offsets { none, zero_point, offset };
struct Quantization {
  int bits = 8;
  int zero_point = 0;
  int group_size = 0;
  ScaleType scale_type = ScaleType::float32;
  Offsets offsets = Offsets::none;
  bool has_table = false;
  int8_t table[16] = {};
};

// A weight of `outputs` x `inputs`, packed by one level for its own vector width.
//
// A linear layer whose parts differ in format is a list of these runs. Their results lie side by side.
struct Matrix {
  [[gnu::always_inline]] int x_width() const { return columns ? gathered_from : inputs; }

  Dtype dtype;
  int outputs;
  int inputs;
  bool gated;  // holds a gate and an up weight, each of `outputs` rows
  Byte* data;
  Quantization quantization = {};
  const int32_t* columns = nullptr;  // the column of x that each input is, or -1 for none; if null, they are in order
  int gathered_from = 0;             // with `columns`, the width of x
  const Matrix* next = nullptr;
  bool is_up = false;  // the run before it is its gate, whose result it replaces with silu(gate) * up
};

// Copies rows of floats into a matrix. In a gated matrix the gate's rows are followed by up's.
struct Pack {
  Matrix matrix;
  int first_row;
  Dtype source_dtype;
  const Byte* source;
  int64_t source_stride_bytes;
  const float* bias;  // one for each source row, or null
};

// Copies a packed bfloat16 matrix into a compact one, of which it is the outputs from `first_output` on.
struct Compact {
  Matrix matrix;
  int first_output;  // a multiple of 32, so that it begins a panel on any level
  Matrix source;
  int64_t* used_bytes;  // starts as the matrix_bytes, and grows with each patch
  int64_t room_bytes;   // if used_bytes ends up beyond this, the matrix is incomplete
};

// Like Pack for quantized rows, as kernels/quantized/rows.py has them. What the format lacks is null.
struct PackQuantized {
  Matrix matrix;
  int first_row;
  const uint8_t* codes;
  const Byte* scales;
  const Byte* offsets;  // or zero points
  const uint16_t* block_scales;
  const uint16_t* block_offsets;
  const float* row_scales;
  const float* bias;
};

// Quantizes rows to a K-quant: with offsets in groups of 32, or without them in groups of 16.
struct ScaleSearch {
  const float* weights;
  int width;  // a multiple of kBlockInputs
  int bits;
  uint8_t* codes;
  uint8_t* scales;
  uint8_t* offsets;  // or null
  uint16_t* block_scales;
  uint16_t* block_offsets;
};

struct Linear {
  Matrix matrix;
  const float* x;
  float* out;
  const int32_t* needed = nullptr;  // [rows]; one with 0 is skipped
};

struct LinearByHead {
  const Matrix* matrices;  // one for each head
  HeadsView x;
  float* out;
};

struct Embed {
  Matrix table;
  const int32_t* token_ids;
  float* out;
  int first = 0;  // the token id of the table's first row; a token outside the table gives zeros
};

// Adds LoRA's terms to a linear layer's result.
struct Adapt {
  const float* x;
  int inputs, outputs, parts, max_rank;
  const int32_t* ends;   // [parts], among the outputs
  const int32_t* ranks;  // [slots][parts]
  const void* down;      // [slots][parts][max_rank][inputs]
  const void* up;        // [slots][max_rank][outputs]
  const int32_t* table_rows;
  const int32_t* slots;  // by table row; -1 for none
  float* out;
  Dtype dtype = Dtype::float32;  // of down and up
};

}  // namespace tune
