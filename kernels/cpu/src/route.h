// The router of a mixture of experts: each token's top experts, and their weights.
#pragma once

#include "rows.h"

namespace tune {
namespace {

// Finds the `wanted` highest of `count` ranks, best first; a tie goes to the lower index. No rank may be NaN.
inline void find_best(const float* ranks, int count, int wanted, int32_t* best) {
  const auto insert = [&](int index, int place) {
    for (; place > 0 && ranks[index] > ranks[best[place - 1]]; --place) best[place] = best[place - 1];
    best[place] = index;
  };
  for (int i = 0; i < wanted; ++i) insert(i, i);
  for (int first = wanted; first < count; first += kLanes) {
    if (!any_above(load_first(ranks + first, count - first, -kInfinity), splat(ranks[best[wanted - 1]]))) continue;
    for (int i = first; i < lesser(first + kLanes, count); ++i)
      if (ranks[i] > ranks[best[wanted - 1]]) insert(i, wanted - 1);
  }
}

// Writes what the experts are ranked by. NaN ranks highest.
inline void rank_experts(const Route& op, const float* logits, float* ranks) {
  for (int i = 0; i < op.experts; i += kLanes) {
    Vec rank = load_first(logits + i, op.experts - i);
    if (op.scoring == Scoring::sigmoid) rank = sigmoid(rank);
    if (op.bias) rank += load_first(op.bias + i, op.experts - i);
    store_first(ranks + i, rank == rank ? rank : splat(kInfinity), op.experts - i);
  }
}

// Ranks the experts outside the best groups last. `group_ranks` and `order` are room for a number for each group.
inline void keep_best_groups(const Route& op, float* ranks, float* group_ranks, int32_t* order) {
  const int size = op.experts / op.groups;
  for (int group = 0; group < op.groups; ++group) {
    const float* own = ranks + group * size;
    int32_t two[2];
    find_best(own, size, 2, two);
    group_ranks[group] = own[two[0]] + own[two[1]];
  }
  find_best(group_ranks, op.groups, op.groups, order);
  for (int place = op.chosen_groups; place < op.groups; ++place)
    for (int i = 0; i < size; ++i) ranks[order[place] * size + i] = -kInfinity;
}

inline void weigh_by_softmax(const Route& op, const float* logits, const int32_t* chosen, float* weights) {
  const float top = logits[chosen[0]];
  for (int c = 0; c < op.choices; ++c) weights[c] = exp(splat(logits[chosen[c]] - top))[0];
  float total = 0;
  if (op.normalises) {
    for (int c = 0; c < op.choices; ++c) total += weights[c];
  } else {
    for (int i = 0; i < op.experts; i += kLanes) {
      const Vec terms = exp(load_first(logits + i, op.experts - i) - top);
      for (int lane = 0; lane < lesser(kLanes, op.experts - i); ++lane) total += terms[lane];
    }
  }
  for (int c = 0; c < op.choices; ++c) weights[c] /= total;
}

inline void weigh_by_sigmoid(const Route& op, const float* logits, const int32_t* chosen, float* weights) {
  float total = 0;
  for (int c = 0; c < op.choices; ++c) total += weights[c] = sigmoid(splat(logits[chosen[c]]))[0];
  for (int c = 0; op.normalises && c < op.choices; ++c) weights[c] /= total + 1e-20f;
}

// Whatever the logits, a token's choices are different experts.
void route(const Route& op, int rows, Pool& pool) {
  const size_t room = op.experts + 2 * op.groups;
  float* scratch = reinterpret_cast<float*>(pool.scratch(rows * room * sizeof(float)));
  for_each_row(rows, op.experts * op.choices, pool, [&](int row) {
    const float* logits = op.logits + size_t(row) * op.experts;
    int32_t* chosen = op.chosen + size_t(row) * op.choices;
    float* weights = op.weights + size_t(row) * op.choices;
    if (op.table_rows[row] == op.padding_row || (op.needed && !op.needed[row])) {
      for (int c = 0; c < op.choices; ++c) chosen[c] = -1, weights[c] = 0;
      return;
    }
    float *ranks = scratch + row * room, *group_ranks = ranks + op.experts;
    rank_experts(op, logits, ranks);
    if (op.chosen_groups < op.groups) keep_best_groups(op, ranks, group_ranks, reinterpret_cast<int32_t*>(group_ranks + op.groups));
    find_best(ranks, op.experts, op.choices, chosen);
    if (op.scoring == Scoring::softmax) weigh_by_softmax(op, logits, chosen, weights);
    else weigh_by_sigmoid(op, logits, chosen, weights);
    for (int c = 0; op.gains && c < op.choices; ++c) weights[c] *= op.gains[chosen[c]];
  });
}

}  // namespace
}  // namespace tune
