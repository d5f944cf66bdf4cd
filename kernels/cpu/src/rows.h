// Ops that treat each row on its own.
#pragma once

#include "vecmath.h"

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

void layer_norm(const LayerNorm& op, int rows, Pool& pool) {
  const int width = op.width;
  for_each_row(rows, width, pool, [&](int row) {
    const size_t start = size_t(row) * width;
    float* sum = (op.residual ? op.residual : op.x) + start;
    Vec total{}, squares{};
    for (int i = 0; i < width; i += kLanes) {
      Vec value = load_first(op.x + start + i, width - i);
      if (op.residual) store_first(sum + i, value += load_first(sum + i, width - i), width - i);
      total += value;
    }
    const float mean = sum_of(total) / float(width);
    const auto centred = [&](int i) { return lane_numbers() < width - i ? load_first(sum + i, width - i) - mean : Vec{}; };
    for (int i = 0; i < width; i += kLanes) squares = fma(centred(i), centred(i), squares);
    const float scale = 1 / __builtin_sqrtf(sum_of(squares) / float(width) + op.eps);
    for (int i = 0; i < width; i += kLanes) {
      const Vec value = fma(centred(i) * scale, load_first(op.weight + i, width - i), load_first(op.bias + i, width - i));
      store_first(op.out + start + i, value, width - i);
      if (op.renews) store_first(sum + i, value, width - i);
    }
  });
}

TUNE_INLINE void normalise_head(float* head, const float* gains, float eps, int size) {
  Vec squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Vec value = load_first(head + i, size - i);
    squares = fma(value, value, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_of(squares) / float(size) + eps);
  for (int i = 0; i < size; i += kLanes)
    store_first(head + i, load_first(head + i, size - i) * scale * load_first(gains + i, size - i), size - i);
}

void normalise(const Normalise& op, int rows, Pool& pool) {
  const HeadsView& x = op.x;
  for_each_row(rows, x.heads * x.size, pool, [&](int row) {
    for (int head = 0; head < x.heads; ++head) normalise_head(x.head(row, head), op.gains.row(head), op.eps, x.size);
  });
}

// Turns dimension i together with i + distance, for each i below `pairs`.
TUNE_INLINE void rotate_head(float* head, const float* rope, int pairs, int distance) {
  for (int i = 0; i < pairs; i += kLanes) {
    const int count = pairs - i;
    const Vec cos = load_first(rope + i, count), sin = load_first(rope + pairs + i, count);
    const Vec low = load_first(head + i, count), high = load_first(head + distance + i, count);
    store_first(head + i, low * cos - high * sin, count);
    store_first(head + distance + i, high * cos + low * sin, count);
  }
}

// Likewise for pairs that lie `step` apart.
TUNE_INLINE void rotate_spaced_pairs(float* head, const float* rope, int pairs, int distance, int step) {
  for (int i = 0; i < pairs; ++i, head += step) {
    const float cos = rope[i], sin = rope[pairs + i], low = head[0], high = head[distance];
    head[0] = low * cos - high * sin;
    head[distance] = high * cos + low * sin;
  }
}

void rotate(const Rotate& op, int rows, Pool& pool) {
  for_each_row(rows, op.x.heads * op.x.size, pool, [&](int row) {
    const float* rope = op.rope + size_t(op.rope_rows[row]) * 2 * op.pairs;
    for (int head = 0; head < op.x.heads; ++head) {
      if (op.step == 1) rotate_head(op.x.head(row, head), rope, op.pairs, op.distance);
      else rotate_spaced_pairs(op.x.head(row, head), rope, op.pairs, op.distance, op.step);
    }
  });
}

void gate(const Gate& op, int rows, Pool& pool) {
  const int width = op.width;
  for_each_row(rows, width, pool, [&](int row) {
    float* x = op.x.row(row);
    const float* gates = op.gates.row(row);
    const Vec shared = activated(splat(gates[0]), op.kind);
    for (int i = 0; i < width; i += kLanes) {
      const Vec factor = op.is_shared ? shared : activated(load_first(gates + i, width - i), op.kind);
      store_first(x + i, load_first(x + i, width - i) * factor, width - i);
    }
  });
}

void activate(const Activate& op, int rows, Pool& pool) {
  const int width = op.width;
  for_each_row(rows, width, pool, [&](int row) {
    const float* x = op.x + size_t(row) * width * (1 + op.gated);
    for (int i = 0; i < width; i += kLanes) {
      Vec value = activated(load_first(x + i, width - i), op.kind);
      if (op.gated) value *= load_first(x + width + i, width - i);
      store_first(op.out + size_t(row) * width + i, value, width - i);
    }
  });
}

void soft_cap(const SoftCap& op, int rows, Pool& pool) {
  for_each_row(rows, op.width, pool, [&](int row) {
    float* x = op.x + size_t(row) * op.width;
    for (int i = 0; i < op.width; i += kLanes) {
      const Vec value = load_first(x + i, op.width - i);
      store_first(x + i, value == value ? tanh(value / op.cap) * op.cap : value, op.width - i);  // the sampler must see a NaN
    }
  });
}

void scale_and_add(const ScaleAndAdd& op, int rows, Pool& pool) {
  for_each_row(rows, op.width, pool, [&](int row) {
    const size_t start = size_t(row) * op.width;
    for (int i = 0; i < op.width; i += kLanes) {
      const Vec other = op.other ? load_first(op.other + start + i, op.width - i) : Vec{};
      store_first(op.x + start + i, fma(load_first(op.x + start + i, op.width - i), splat(op.scale), other), op.width - i);
    }
  });
}

void take_rows(const TakeRows& op, int rows, Pool& pool) {
  for_each_row(rows, op.width, pool, [&](int row) {
    std::memcpy(op.out + size_t(row) * op.width, op.x + size_t(op.indices[row]) * op.width, op.width * sizeof(float));
  });
}

void copy_rows(const CopyRows& op, int rows, Pool& pool) {
  for_each_row(rows, op.width, pool, [&](int row) { std::memcpy(op.to.row(row), op.from.row(row), op.width * sizeof(float)); });
}

}  // namespace
}  // namespace tune
