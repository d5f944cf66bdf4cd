// The operands of the ops on logits.
#pragma once

#include "common.h"

namespace tune {

// Edits logits: biases and token masks.
struct EditLogits {
  float* logits;
  int vocab_size;
  const int32_t* rows;
  const int32_t* mask_of;  // -1 for none
  const uint32_t* masks;   // [masks][a bit for each token]
  const int32_t* edit_ends;
  const int32_t* token_ids;  // one for each edit
  const float* biases;
};

struct Penalise {
  struct Strengths {
    float repetition, frequency, presence;
  };

  float* logits;
  int vocab_size;
  const int32_t* rows;
  const int32_t* histories;  // [requests][history_width]
  int history_width;
  const int32_t* history_of;
  const int32_t* prompt_lens;
  const int32_t* lengths;
  const Strengths* strengths;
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

}  // namespace tune
