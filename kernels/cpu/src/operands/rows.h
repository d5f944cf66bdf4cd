// The operands of the ops that treat each row on its own.
#pragma once

#include "common.h"

namespace tune {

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

struct Normalise {
  HeadsView x;
  View gains;  // a row for each head
  float eps;
};

struct Rotate {
  HeadsView x;
  const float* rope;         // [row][cosines, then sines]
  const int32_t* rope_rows;  // [tokens]
  int pairs, distance, step;
};

struct Gate {
  View x;
  View gates;
  int width;
  bool is_shared;  // one gate serves a whole row
  Activation kind;
};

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

struct TakeRows {
  const float* x;
  const int32_t* indices;
  int width;
  float* out;
};

struct CopyRows {
  View from, to;
  int width;
};

}  // namespace tune
