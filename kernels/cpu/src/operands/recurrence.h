// The paged state of a recurrence, and the operands of the ops that carry it from step to step.
#pragma once

#include "common.h"

namespace tune {

// kernels/state_layout.py pads each row of a state to a multiple of this.
constexpr int kStateWidthMultiple = 16;
constexpr int kMaxTaps = 16;
constexpr int kMaxScanKeySize = 256;

// Where each request's floats lie, with the batch that uses them.
struct PagedState {
  View pages;  // a row for each block
  int page_size;
  int first_entry;
  int offset;
  int max_pending;
  TokenBatch batch;
};

struct Convolve {
  PagedState state;
  View x;
  int channels, taps;
  const float* weights;  // [taps][channels]
  const float* bias;     // or null
  bool has_silu;
  float* out;
};

struct ScanWeights {
  int heads, head_size, groups, key_size;
  const float* rates;  // [heads]; or [key_size][heads] if `has_row_rates`, which the delta rule cannot have
  bool has_row_rates;
  const float* step_biases;
  float least_step, most_step;
  const float* skips;  // or null
};

struct Scan {
  PagedState state;
  const int32_t* settled;  // [requests][before and after this step]
  ScanWeights weights;
  View queries, keys, values, steps;
  View strengths;  // its data is null, except in the delta rule
  float* out;
};

}  // namespace tune
