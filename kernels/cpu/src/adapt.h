// LoRA: adds a low-rank product to each row whose request has an adapter.
//
// Up to four neighbouring rows of one adapter share each read of its weights. Each has sums of its own, taken in
// one order, so a row's result does not depend on its neighbours.
#pragma once

#include "rows.h"

namespace tune {
namespace {

constexpr int kAdaptedRows = 4;

template <int Rows>
void adapt_rows(const Adapt& op, int row, int slot, int part) {
  const int rank = op.ranks[slot * op.parts + part], inputs = op.inputs;
  const float* x = op.x + size_t(row) * inputs;
  const float* down = op.down + size_t(slot * op.parts + part) * op.max_rank * inputs;
  float low[Rows][kMaxRank];
  for (int k = 0; k < rank; ++k, down += inputs) {
    Vec sums[Rows][2] = {};
    int i = 0;
    for (; i + 2 * kLanes <= inputs; i += 2 * kLanes)
      TUNE_UNROLL for (int c = 0; c < 2; ++c)
        TUNE_UNROLL for (int r = 0; r < Rows; ++r)
          sums[r][c] = fma(load(x + r * inputs + i + c * kLanes), load(down + i + c * kLanes), sums[r][c]);
    for (; i < inputs; i += kLanes)
      TUNE_UNROLL for (int r = 0; r < Rows; ++r)
        sums[r][0] = fma(load_first(x + r * inputs + i, inputs - i), load_first(down + i, inputs - i), sums[r][0]);
    TUNE_UNROLL for (int r = 0; r < Rows; ++r) low[r][k] = sum_of(sums[r][0] + sums[r][1]);
  }
  const float* up = op.up + size_t(slot) * op.max_rank * op.outputs;
  for (int i = part ? op.ends[part - 1] : 0, end = op.ends[part]; rank && i < end; i += kLanes) {
    Vec sums[Rows] = {};
    for (int k = 0; k < rank; ++k) {
      const Vec weights = load_first(up + size_t(k) * op.outputs + i, end - i);
      TUNE_UNROLL for (int r = 0; r < Rows; ++r) sums[r] = fma(splat(low[r][k]), weights, sums[r]);
    }
    TUNE_UNROLL for (int r = 0; r < Rows; ++r) {
      float* out = op.out + size_t(row + r) * op.outputs + i;
      store_first(out, load_first(out, end - i) + sums[r], end - i);
    }
  }
}

void adapt(const Adapt& op, int rows, Pool& pool) {
  const auto slot_of = [&](int row) { return op.slots[op.table_rows[row]]; };
  int first = 0;
  while (first < rows && slot_of(first) < 0) ++first;
  if (first == rows) return;
  const int groups = ceil_div(rows - first, kAdaptedRows);
  pool.run(groups * op.parts, [&](int task) {
    const int begin = first + task % groups * kAdaptedRows, end = lesser(rows, begin + kAdaptedRows);
    for (int row = begin, count; row < end; row += count) {
      const int slot = slot_of(row);
      for (count = 1; row + count < end && slot_of(row + count) == slot;) ++count;
      if (slot >= 0)
        with_constant<kAdaptedRows>(count, [&]<int Rows>(Constant<Rows>) { adapt_rows<Rows>(op, row, slot, task / groups); });
    }
  });
}

}  // namespace
}  // namespace tune
