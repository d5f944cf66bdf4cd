// Quantizes weights to K-quants, searching for the scales and offsets that lose least.
//
// Each lane works on a row of its own, and no product is fused with a sum. So every level finds the same codes.
#pragma once

#include "matmul/panels.h"
#include "vecmath.h"

namespace tune {
namespace {

TUNE_INLINE Vec rounded(Vec x) { return x + kRounder - kRounder; }
TUNE_INLINE Vec clamped(Vec x, float least, float most) { return lesser(greater(x, splat(least)), splat(most)); }
TUNE_INLINE Vec inverse(Vec x) { return magnitude(x) > 1e-30f ? 1 / x : Vec{}; }
TUNE_INLINE Vec as_float16(Vec x) { return from_float16(to_float16(x)); }

// The weights that a group's levels stand for: scale * level + offset.
struct Grid {
  Vec scale, offset;
};

// One group of each lane's row. Levels run from `least` to `most`.
template <int Size>
struct GroupSearch {
  // An error in a large weight costs more than one in a small weight: the model made it large because it is used.
  void set_costs() {
    Vec total{};
    for (int i = 0; i < Size; ++i) total += magnitude(weights[i]);
    const Vec unit = inverse(total * (1.0f / Size));
    for (int i = 0; i < Size; ++i) {
      costs[i] = kEvenCost + magnitude(weights[i]) * unit;
      of_one += costs[i];
      of_weight += costs[i] * weights[i];
    }
  }

  TUNE_INLINE Vec level(int i, Vec factor, Vec offset) const { return rounded(clamped((weights[i] - offset) * factor, least, most)); }

  Vec loss(Grid grid) const {
    const Vec factor = inverse(grid.scale);
    Vec total{};
    for (int i = 0; i < Size; ++i) {
      const Vec error = level(i, factor, grid.offset) * grid.scale + grid.offset - weights[i];
      total += costs[i] * error * error;
    }
    return total;
  }

  // Rounds to a grid, and then moves that grid to fit the levels best. It keeps the best fit so far in `best`.
  template <bool HasOffset>
  void try_grid(Grid grid) {
    const Vec factor = inverse(grid.scale);
    Vec of_level{}, of_square{}, of_product{};  // sums, by cost
    for (int i = 0; i < Size; ++i) {
      const Vec own = level(i, factor, grid.offset), by_cost = own * costs[i];
      of_square += by_cost * own;
      of_product += by_cost * weights[i];
      if constexpr (HasOffset) of_level += by_cost;
    }
    Grid fit{};
    if constexpr (HasOffset) {
      const Vec offset = (of_square * of_weight - of_level * of_product) * inverse(of_one * of_square - of_level * of_level);
      fit.offset = of_one * of_square - of_level * of_level > 0.5f ? offset : grid.offset;
      fit.offset = lesser(fit.offset, Vec{});
    }
    fit.scale = (of_product - fit.offset * of_level) * inverse(of_square);
    // The loss, less the part that no grid changes.
    const Vec own_loss = fit.offset * (fit.offset * of_one - 2 * of_weight) - fit.scale * fit.scale * of_square;
    keep_if(own_loss < best_loss, fit, own_loss);
  }

  TUNE_INLINE void keep_if(Ints is_better, Grid grid, Vec own_loss) {
    best = {is_better ? grid.scale : best.scale, is_better ? grid.offset : best.offset};
    best_loss = is_better ? own_loss : best_loss;
  }

  // Tries grids whose ends lie up to a step inside the extreme weights, or a little outside. No offset is positive.
  void fit_with_offset() {
    Vec low{}, high = weights[0];
    for (int i = 0; i < Size; ++i) low = lesser(low, weights[i]), high = greater(high, weights[i]);
    for (float below : {0.0f, -0.3f, 0.3f, 0.6f, 0.9f})
      for (float above : {0.0f, -0.3f, 0.3f, 0.6f, 0.9f}) {
        const Vec scale = (high - low) * (1 / (most + below + above));
        try_grid<true>({scale, low + below * scale});
      }
    try_grid<true>(best);
  }

  // Tries grids that put the largest weight near the lowest level, which has no twin among the positive ones.
  void fit_without_offset() {
    Vec largest{};
    for (int i = 0; i < Size; ++i) largest = magnitude(weights[i]) > magnitude(largest) ? weights[i] : largest;
    for (int i = -12; i <= 3; ++i) try_grid<false>({largest * (1 / (least - 0.25f * float(i))), Vec{}});
  }

  static constexpr float kEvenCost = 1.25f;

  float least, most;
  Vec weights[Size], costs[Size];
  Vec of_one{}, of_weight{};  // sums, by cost
  Grid best{};
  Vec best_loss = splat(kInfinity);
};

// Quantizes one block of up to kLanes rows. First each group finds its best grid. Those set the block's scales, and
// then each group takes the best whole multiples of them that lie near its grid.
template <int Size, bool HasOffset>
void search_block(const ScaleSearch& op, int first_row, int rows, int block) {
  constexpr int kGroups = kBlockInputs / Size;
  const float least = HasOffset ? 0 : -float(1 << (op.bits - 1)), most = least + float((1 << op.bits) - 1);
  const float least_multiple = HasOffset ? 0 : -127, most_multiple = HasOffset ? 63 : 127;
  const size_t blocks = op.width / kBlockInputs;
  const auto index_of = [&](int lane) { return (first_row + lane) * blocks + block; };

  GroupSearch<Size> groups[kGroups];
  Grid extremes{};
  for (int g = 0; g < kGroups; ++g) {
    GroupSearch<Size>& group = groups[g];
    group.least = least, group.most = most;
    for (int lane = 0; lane < kLanes; ++lane) {
      const float* from = op.weights + index_of(lesser(lane, rows - 1)) * kBlockInputs + g * Size;
      for (int i = 0; i < Size; ++i) group.weights[i][lane] = from[i];
    }
    group.set_costs();
    HasOffset ? group.fit_with_offset() : group.fit_without_offset();
    extremes = {greater(extremes.scale, magnitude(group.best.scale)), lesser(extremes.offset, group.best.offset)};
  }
  // A unit that is rounded to 0, as a tiny one would be, would lose the whole block.
  constexpr float kLeastFloat16 = 0x1p-24f;
  const Grid unit{as_float16(greater(extremes.scale / most_multiple, splat(kLeastFloat16))),
                  as_float16(lesser(extremes.offset / most_multiple, splat(-kLeastFloat16)))};

  for (int g = 0; g < kGroups; ++g) {
    GroupSearch<Size>& group = groups[g];
    const Grid near{rounded(group.best.scale / unit.scale), rounded(group.best.offset / unit.offset)};
    group.best_loss = splat(kInfinity);
    for (float scale_step : {0.0f, -1.0f, 1.0f})
      for (float offset_step : {0.0f, -1.0f, 1.0f}) {
        if (!HasOffset && offset_step != 0) continue;
        const Grid multiples{clamped(near.scale + scale_step, least_multiple, most_multiple),
                             clamped(near.offset + offset_step, 0, most_multiple)};
        const Vec loss = group.loss({multiples.scale * unit.scale, multiples.offset * unit.offset});
        group.keep_if(loss < group.best_loss, multiples, loss);
      }
    const Vec factor = inverse(group.best.scale * unit.scale), offset = group.best.offset * unit.offset;
    Ints codes[Size];
    for (int i = 0; i < Size; ++i) codes[i] = round_to_int(group.level(i, factor, offset) - least);
    const Ints scales = round_to_int(group.best.scale), offsets = round_to_int(group.best.offset);
    for (int lane = 0; lane < rows; ++lane) {
      uint8_t* to = op.codes + index_of(lane) * kBlockInputs + g * Size;
      for (int i = 0; i < Size; ++i) to[i] = uint8_t(codes[i][lane]);
      op.scales[index_of(lane) * kGroups + g] = uint8_t(scales[lane]);
      if (HasOffset) op.offsets[index_of(lane) * kGroups + g] = uint8_t(offsets[lane]);
    }
  }
  const Halves block_scales = to_float16(unit.scale), block_offsets = to_float16(unit.offset);
  for (int lane = 0; lane < rows; ++lane) {
    op.block_scales[index_of(lane)] = block_scales[lane];
    if (HasOffset) op.block_offsets[index_of(lane)] = block_offsets[lane];
  }
}

void scale_search(const ScaleSearch& op, int rows, Pool& pool) {
  pool.run(ceil_div(rows, kLanes), [&](int task) {
    const int first = task * kLanes, count = lesser(kLanes, rows - first);
    for (int block = 0; block < op.width / kBlockInputs; ++block)
      op.offsets ? search_block<32, true>(op, first, count, block) : search_block<16, false>(op, first, count, block);
  });
}

}  // namespace
}  // namespace tune
