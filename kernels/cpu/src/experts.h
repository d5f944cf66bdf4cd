// A mixture of experts: top-k routing, each expert's MLP on its tokens, and the weighted sum of the outputs.
#pragma once

#include "matmul/linear.h"
#include "rows.h"

namespace tune {
namespace {

// Whatever the logits, a token's choices are different experts.
void route(const Route& op, int rows, Pool& pool) {
  for_each_row(rows, op.experts * op.choices, pool, [&](int row) {
    const float* logits = op.logits + size_t(row) * op.experts;
    int32_t* chosen = op.chosen + size_t(row) * op.choices;
    float* weights = op.weights + size_t(row) * op.choices;
    for (int c = 0; c < op.choices; ++c) {
      int best = -1;
      for (int expert = 0; expert < op.experts; ++expert) {
        if (best >= 0 && !(logits[expert] > logits[best])) continue;
        int earlier = 0;
        while (earlier < c && chosen[earlier] != expert) ++earlier;
        if (earlier == c) best = expert;
      }
      chosen[c] = best;
    }
    const auto weight_of = [&, top = logits[chosen[0]]](int expert) { return exp(splat(logits[expert] - top))[0]; };
    float total = 0;
    for (int i = 0; i < (op.normalises ? op.choices : op.experts); ++i) total += weight_of(op.normalises ? chosen[i] : i);
    const bool is_padding = op.table_rows[row] == op.padding_row;
    for (int c = 0; c < op.choices; ++c) {
      weights[c] = is_padding ? 0 : weight_of(chosen[c]) / total;
      if (is_padding) chosen[c] = -1;
    }
  });
}

// All threads share one expert at a time. The weights of one that nobody chose are never read.
void experts(const Experts& op, int rows, Pool& pool) {
  const int picks = rows * op.tokens_in_a_row * op.choices, width = op.gate_up->x_width();
  const size_t row_bytes = width * sizeof(float);
  for_each_row(picks, width, pool, [&](int pick) {
    const int expert = op.chosen[pick] - op.first;
    if (expert < 0 || expert >= op.count) std::memset(op.out + size_t(pick) * width, 0, row_bytes);
  });
  for (int expert = 0; expert < op.count; ++expert) {
    int count = 0;
    for (int pick = 0; pick < picks; ++pick)
      if (op.chosen[pick] == op.first + expert) op.picked[count++] = pick;
    if (!count) continue;
    for_each_row(count, width, pool, [&](int i) {
      std::memcpy(op.inputs + size_t(i) * width, op.x + size_t(op.picked[i] / op.choices) * width, row_bytes);
    });
    linear({op.gate_up[expert], op.inputs, op.inner}, count, pool);
    linear({op.down[expert], op.inner, op.inputs}, count, pool);
    for_each_row(count, width, pool, [&](int i) {
      std::memcpy(op.out + size_t(op.picked[i]) * width, op.inputs + size_t(i) * width, row_bytes);
    });
  }
}

void blend(const Blend& op, int rows, Pool& pool) {
  const int width = op.width;
  for_each_row(rows, width * op.choices, pool, [&](int row) {
    const float *x = op.x + row * op.stride, *weights = op.weights + size_t(row) * op.choices;
    for (int i = 0; i < width; i += kLanes) {
      Vec sum{};
      for (int c = 0; c < op.choices; ++c) sum = fma(load_first(x + c * width + i, width - i), splat(weights[c]), sum);
      store_first(op.out + size_t(row) * width + i, sum, width - i);
    }
  });
}

}  // namespace
}  // namespace tune
