// The operands of each op, and the table of kernels that every instruction-set level fills in.
// Activations are float32 rows. The number of rows is an argument of the call and never an operand,
// so that one recorded op serves every batch size.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pool.h"

namespace tune {

using Byte = unsigned char;

enum class Dtype { float32, bfloat16, float16, int8 };

// The cache is stored in pages of this many tokens; block and head sizes are multiples of it.
constexpr int kPageTokens = 16;
constexpr int kMaxHeadSize = 256;

// A weight of `outputs` x `inputs`, packed by one level for its own vector width.
struct Matrix {
  Dtype dtype;
  int outputs;
  int inputs;
  bool gated;  // holds a gate and an up weight, each of `outputs` rows
  Byte* data;
};

// Copies checkpoint rows into a matrix. In a gated matrix the gate's rows are followed by up's.
struct Pack {
  Matrix matrix;
  int first_row;
  Dtype source_dtype;
  const Byte* source;
  int64_t source_stride_bytes;
  const float* bias;  // one for each source row, or null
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
  int first = 0;  // the token of the table's first row; one that it lacks gives zeros
};

struct RmsNorm {
  const float* x;
  float* residual;  // if not null: residual += x, and that sum is normalised
  const float* weight;
  float eps;
  int width;
  float* out;
};

struct TakeRows {
  const float* x;
  const int32_t* indices;
  int width;
  float* out;
};

// One layer's cache, with the batch's way into it.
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
  const float* rope;  // [position][cosines, then sines]
};

struct Attention {
  PagedKV kv;
  const float* q;
  int64_t q_stride;
  int heads;
  float scale;
  float* out;
};

struct Steer {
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

struct Level {
  const char* name;
  size_t (*matrix_bytes)(const Matrix&);
  Kernel<Pack> pack;
  Kernel<Linear> linear;
  Kernel<Embed> embed;
  Kernel<RmsNorm> rms_norm;
  Kernel<TakeRows> take_rows;
  Kernel<RopeAndCache> rope_and_cache;
  Kernel<Attention> attention;
  Kernel<Steer> steer;
  Kernel<Sample> sample;
  Kernel<Probabilities> probabilities;
  Kernel<Score> score;
};

}  // namespace tune
