// LoRA: adds a low-rank product to each row whose request has an adapter.
//
// Up to four rows of one adapter share each read of its weights. Each has sums of its own, taken in
// one order, so a row's result does not depend on the others.
#pragma once

#include "formats.h"
#include "prefetch.h"

namespace tune {
namespace {

constexpr int kAdaptedRows = 4;

// A few rows that use the same adapter.
struct AdaptedRows {
  int slot, count;
  size_t rows[kAdaptedRows];
};

template <class Format, int Rows>
void adapt_rows(const Adapt& op, const AdaptedRows& group, int part) {
  using Element = typename Format::Element;
  const int rank = op.ranks[group.slot * op.parts + part], first = part ? op.ends[part - 1] : 0, end = op.ends[part];
  const auto* down = reinterpret_cast<const Element*>(op.down) + size_t(group.slot * op.parts + part) * op.max_rank * op.inputs;
  const auto* up = reinterpret_cast<const Element*>(op.up) + size_t(group.slot) * op.max_rank * op.outputs;
  // Calls the body for two vectors at a time, and then for one, with how many of its elements exist.
  const auto sweep = [](int i, int stop, const auto& body) {
    for (; i + 2 * kLanes <= stop; i += 2 * kLanes) body(i, Constant<2>{}, kLanes);
    for (; i < stop; i += kLanes) body(i, Constant<1>{}, stop - i);
  };
  float low[Rows][kMaxRank];
  for (int k = 0; k < rank; ++k, down += op.inputs) {
    for (int i = first; i < end; i += kLineBytes / sizeof(Element)) prefetch_far(reinterpret_cast<const Byte*>(up + size_t(k) * op.outputs + i));
    Vec sums[Rows][2] = {};
    sweep(0, op.inputs, [&]<int Columns>(int i, Constant<Columns>, int left) {
      prefetch_near(reinterpret_cast<const Byte*>(down + i) + 2048);
      TUNE_UNROLL for (int c = 0; c < Columns; ++c) {
        const Vec weights = read_first<Format>(down + i + c * kLanes, left);
        TUNE_UNROLL for (int r = 0; r < Rows; ++r)
          sums[r][c] = fma(load_first(op.x + group.rows[r] * op.inputs + i + c * kLanes, left), weights, sums[r][c]);
      }
    });
    TUNE_UNROLL for (int r = 0; r < Rows; ++r) low[r][k] = sum_of(sums[r][0] + sums[r][1]);
  }
  sweep(rank ? first : end, end, [&]<int Columns>(int i, Constant<Columns>, int left) {
    Vec sums[Rows][Columns] = {};
    for (int k = 0; k < rank; ++k)
      TUNE_UNROLL for (int c = 0; c < Columns; ++c) {
        const Vec weights = read_first<Format>(up + size_t(k) * op.outputs + i + c * kLanes, left);
        TUNE_UNROLL for (int r = 0; r < Rows; ++r) sums[r][c] = fma(splat(low[r][k]), weights, sums[r][c]);
      }
    TUNE_UNROLL for (int r = 0; r < Rows; ++r)
      TUNE_UNROLL for (int c = 0; c < Columns; ++c) {
        float* out = op.out + group.rows[r] * op.outputs + i + c * kLanes;
        store_first(out, load_first(out, left) + sums[r][c], left);
      }
  });
}

void adapt(const Adapt& op, int rows, Pool& pool) {
  auto* groups = reinterpret_cast<AdaptedRows*>(pool.scratch(rows * sizeof(AdaptedRows)));
  int count = 0, slots = 0;
  for (int row = 0; row < rows; ++row) slots = greater(slots, op.slots[op.table_rows[row]] + 1);
  for (int slot = 0; slot < slots; ++slot)
    for (int row = 0; row < rows; ++row) {
      if (op.slots[op.table_rows[row]] != slot) continue;
      if (!count || groups[count - 1].slot != slot || groups[count - 1].count == kAdaptedRows) groups[count++] = {slot, 0, {}};
      groups[count - 1].rows[groups[count - 1].count++] = row;
    }
  if (!count) return;
  with_float_format(op.dtype, [&]<class Format>(Format) {
    pool.run(count * op.parts, [&](int task) {
      const AdaptedRows& group = groups[task / op.parts];
      with_constant<kAdaptedRows>(group.count, [&]<int Rows>(Constant<Rows>) { adapt_rows<Format, Rows>(op, group, task % op.parts); });
    });
  });
}

}  // namespace
}  // namespace tune
