// The operands of each op, and the table of kernels that every instruction-set level fills in.
// Activations are float32 rows. The number of rows is an argument of the call and never an operand,
// so that one recorded op serves every batch size. kernels/interface.py has each op's contract.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pool.h"

namespace tune {

using Byte = unsigned char;

// Of a cache, or of a matrix. An int8 matrix has a scale for each output, and a grouped one has integers in groups.
enum class Dtype { float32, bfloat16, float16, int8, fp8, grouped };

// The cache is stored in pages of this many tokens; block and head sizes are multiples of it.
constexpr int kPageTokens = 16;
constexpr int kMaxHeadSize = 256;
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

// Likewise for quantized rows, as kernels/quantized/rows.py has them. What the format lacks is null.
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
};

struct Embed {
  Matrix table;
  const int32_t* token_ids;
  float* out;
  int first = 0;  // the token id of the table's first row; a token outside the table gives zeros
};

struct RmsNorm {
  const float* x;
  float* residual;  // if not null: residual += x, and that sum is normalised
  const float* weight;
  float eps;
  int width;
  float* out;
};

struct LayerNorm {
  float* x;
  float* residual;  // as in RmsNorm
  const float* weight;
  const float* bias;
  float eps;
  int width;
  bool renews;  // post-norm: the result is also written over the residual, or over x if there is none
  float* out;
};

enum class Activation { silu, gelu, gelu_tanh };

struct Activate {
  const float* x;
  Activation kind;
  bool gated;  // a row of x has the gate's half and then up's
  int width;   // of out
  float* out;
};

struct SoftCap {
  float* x;
  float cap;
  int width;
};

struct ScaleAndAdd {
  float* x;
  float scale;
  const float* other;  // or null
  int width;
};

struct Route {
  const float* logits;
  int experts;
  int choices;
  bool normalises;
  const int32_t* table_rows;
  int padding_row;
  int32_t* chosen;  // [rows][choices]
  float* weights;   // [rows][choices]
};

// A row may hold several tokens side by side.
struct Experts {
  const Matrix* gate_up;  // one for each expert
  const Matrix* down;
  int first, count;  // the experts that are here
  int choices;
  int tokens_in_a_row;
  const float* x;
  const int32_t* chosen;
  float* inputs;    // scratch, as large as x
  float* inner;     // scratch, a row of an expert's width for each token
  int32_t* picked;  // scratch, an index for each token
  float* out;       // [tokens][choices][width]
};

// Combines each token's expert outputs by their weights.
struct Blend {
  const float* x;  // [rows][choices][width]
  int64_t stride;
  const float* weights;
  int choices, width;
  float* out;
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

struct TakeRows {
  const float* x;
  const int32_t* indices;
  int width;
  float* out;
};

// One layer's cache, with the batch's block tables and positions.
struct PagedKV {
  Dtype dtype;
  Byte* data;
  int kv_heads;
  int head_size;
  int block_size;
  const int32_t* block_tables;  // [requests][table_width]
  int table_width;
  const int32_t* table_rows;  // [tokens]; a request's tokens are adjacent and in order
  const int32_t* positions;   // [tokens]
};

struct RopeAndCache {
  PagedKV kv;
  float* qkv;  // [tokens][(heads + 2 * kv_heads) * head_size], rotated in place
  int heads;
  const float* rope;             // [row][cosines, then sines], or null
  const float* gains = nullptr;  // [2][head_size]: each query and key head is first normalised with these
  float eps = 0;
  const int32_t* rope_rows = nullptr;  // [tokens]; without them, the positions
};

struct Attention {
  PagedKV kv;
  const float* q;
  int64_t q_stride;
  int heads;
  float scale;
  float* out;
  int window = 0;
  float cap = 0;
  const float* slopes = nullptr;  // [heads]
  bool causal = true;
};

// Edits logits: biases, penalties and token masks.
struct EditLogits {
  struct Edit {
    float bias, divisor, penalty;
  };

  float* logits;
  int vocab_size;
  const int32_t* rows;
  const int32_t* mask_of;  // -1 for none
  const uint32_t* masks;   // [masks][a bit for each token]
  const int32_t* edit_ends;
  const int32_t* token_ids;  // one for each edit
  const Edit* edits;
};

struct Sample {
  const float* logits;
  int vocab_size;
  const float* temperature;
  const float* min_p;
  const int32_t* top_k;
  const float* top_p;
  const int64_t* noise_keys;
  int32_t* out;
};

struct Probabilities {
  const float* logits;
  int vocab_size;
  const float* temperature;
  const float* min_p;
  const int32_t* top_k;
  const float* top_p;
  float* out;  // as the logits
};

// Computes the log-probabilities of a target token and of the likeliest ones.
struct Score {
  const float* logits;
  int vocab_size;
  const int32_t* rows;
  const int32_t* targets;
  int count;
  int32_t* token_ids;  // [rows][1 + count]
  float* logprobs;     // likewise
  int32_t* ranks;
};

template <class Op>
using Kernel = void (*)(const Op&, int rows, Pool&);

// The kernels that were compiled for one instruction set.
struct Level {
  const char* name;
  size_t (*matrix_bytes)(const Matrix&);
  Kernel<Pack> pack;
  Kernel<PackQuantized> pack_quantized;
  Kernel<ScaleSearch> scale_search;
  Kernel<Linear> linear;
  Kernel<Embed> embed;
  Kernel<RmsNorm> rms_norm;
  Kernel<TakeRows> take_rows;
  Kernel<RopeAndCache> rope_and_cache;
  Kernel<Attention> attention;
  Kernel<EditLogits> edit_logits;
  Kernel<Sample> sample;
  Kernel<Probabilities> probabilities;
  Kernel<Score> score;
  Kernel<LayerNorm> layer_norm;
  Kernel<Activate> activate;
  Kernel<SoftCap> soft_cap;
  Kernel<ScaleAndAdd> scale_and_add;
  Kernel<Route> route;
  Kernel<Experts> experts;
  Kernel<Blend> blend;
  Kernel<Adapt> adapt;
};

}  // namespace tune
