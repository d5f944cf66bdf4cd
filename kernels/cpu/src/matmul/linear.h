// Linear layers: one on its own, or a wave of them whose tasks share the threads, as those of heads and experts do.
#pragma once

#include <new>

#include "matmul.h"

namespace tune {
namespace {

// Some rows times a linear layer's matrix, with all of its runs.
struct LinearJob {
  const Matrix* matrix;
  PickedRows<const float> x;
  PickedRows<float> out;
  int rows;
};

// A wave has few enough rows that they stay in cache from staging to product, unless one job alone has more.
constexpr int kMaxWaveJobs = 64;
inline int max_wave_rows(const Pool& pool) { return greater(256, 32 * pool.threads()); }

inline int outputs_of(const Matrix& matrix) {
  int width = 0;
  for (const Matrix* run = &matrix; run; run = run->next) width += run->is_up ? 0 : run->outputs;
  return width;
}

// Products that run together: the threads meet once after staging them all, and once after computing them all.
class Matmuls {
 public:
  Matmuls() {}

  void add(const Matrix& run, PickedRows<const float> x, PickedRows<float> out, int rows, int threads, int peers) {
    const Matmul* added = new (&matmuls_[count_]) Matmul(run, x, out, rows, threads, peers);
    tile_starts_[count_ + 1] = tile_starts_[count_] + added->tiles();
    task_starts_[count_ + 1] = task_starts_[count_] + added->tasks();
    staged_bytes_ += added->staged_bytes();
    ++count_;
  }

  bool is_empty() const { return count_ == 0; }

  void run(Pool& pool) {
    Byte* staged = pool.scratch(staged_bytes_);
    for (int i = 0; i < count_; staged += matmuls_[i++].staged_bytes()) matmuls_[i].stage_in(staged);
    run_each(tile_starts_, &Matmul::stage, pool);
    run_each(task_starts_, &Matmul::compute, pool);
  }

 private:
  void run_each(const int* starts, void (Matmul::*method)(int) const, Pool& pool) const {
    pool.run(starts[count_], [&](int task) {
      int i = 0;
      while (starts[i + 1] <= task) ++i;
      (matmuls_[i].*method)(task - starts[i]);
    });
  }

  union {
    Matmul matmuls_[kMaxWaveJobs];  // the union leaves them unconstructed
  };
  int tile_starts_[kMaxWaveJobs + 1] = {}, task_starts_[kMaxWaveJobs + 1] = {};
  int count_ = 0;
  size_t staged_bytes_ = 0;
};

// Runs the first run of every job's matrix, then every second one, and so on, since an up follows its gate.
void multiply_wave(const LinearJob* jobs, int count, Pool& pool) {
  for (int depth = 0;; ++depth) {
    Matmuls matmuls;
    for (const LinearJob* job = jobs; job != jobs + count; ++job) {
      const Matrix* run = job->matrix;
      PickedRows<float> out = job->out;
      for (int i = 0; run && i < depth; ++i, run = run->next) out.data += run->outputs;
      if (run) matmuls.add(*run, job->x, run->is_up ? job->out : out, job->rows, pool.threads(), count);
    }
    if (matmuls.is_empty()) return;
    matmuls.run(pool);
  }
}

void linear(const Linear& op, int rows, Pool& pool) {
  LinearJob job{&op.matrix, {op.x, op.matrix.x_width()}, {op.out, outputs_of(op.matrix)}, rows};
  if (op.needed) {
    auto* picked = reinterpret_cast<int32_t*>(pool.outer_scratch(rows * sizeof(int32_t)));
    job.rows = 0;
    for (int row = 0; row < rows; ++row)
      if (op.needed[row]) picked[job.rows++] = row;
    if (job.rows < rows) job.x.picked = job.out.picked = picked;  // otherwise they are staged faster in place
  }
  if (job.rows) multiply_wave(&job, 1, pool);
}

void linear_by_head(const LinearByHead& op, int rows, Pool& pool) {
  const int heads = op.x.heads, outputs = outputs_of(*op.matrices);
  const int wave_heads = lesser(kMaxWaveJobs, ceil_div(max_wave_rows(pool), rows));
  for (int first = 0; first < heads; first += wave_heads) {
    LinearJob jobs[kMaxWaveJobs];
    const int count = lesser(wave_heads, heads - first);
    for (int i = 0, head = first; i < count; ++i, ++head)
      jobs[i] = {op.matrices + head, {op.x.head(0, head), op.x.stride}, {op.out + head * outputs, heads * outputs}, rows};
    multiply_wave(jobs, count, pool);
  }
}

}  // namespace
}  // namespace tune
