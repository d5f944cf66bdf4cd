// Ops that treat each row on its own.
#pragma once

#include "vec.h"

namespace tune {
namespace {

// Gives a task enough rows of `width` elements to outweigh the cost of handing it over.
template <class Body>
void for_each_row(int rows, int width, Pool& pool, const Body& body) {
  const int per_task = ceil_div(4096, width);
  pool.run(ceil_div(rows, per_task), [&](int task) {
    for (int row = task * per_task; row < lesser(rows, (task + 1) * per_task); ++row) body(row);
  });
}

void rms_norm(const RmsNorm& op, int rows, Pool& pool) {
  const int width = op.width;
  for_each_row(rows, width, pool, [&](int row) {
    const size_t start = size_t(row) * width;
    const float* x = op.x + start;
    float* residual = op.residual ? op.residual + start : nullptr;
    Vec squares{};
    for (int i = 0; i < width; i += kLanes) {
      Vec value = load_first(x + i, width - i);
      if (residual) {
        value += load_first(residual + i, width - i);
        store_first(residual + i, value, width - i);
      }
      squares = fma(value, value, squares);
    }
    if (residual) x = residual;
    const float scale = 1 / __builtin_sqrtf(sum_of(squares) / float(width) + op.eps);
    for (int i = 0; i < width; i += kLanes)
      store_first(op.out + start + i, load_first(x + i, width - i) * scale * load_first(op.weight + i, width - i), width - i);
  });
}

void take_rows(const TakeRows& op, int rows, Pool& pool) {
  for_each_row(rows, op.width, pool, [&](int row) {
    std::memcpy(op.out + size_t(row) * op.width, op.x + size_t(op.indices[row]) * op.width, op.width * sizeof(float));
  });
}

}  // namespace
}  // namespace tune
