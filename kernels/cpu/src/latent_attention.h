// Attention over a latent cache, in which all heads share each token's latent as both key and value.
//
// A query is one head of one token, and has a lane to itself. A tile of queries meets the cache a step of keys at a
// time: the step is widened to floats, and both products broadcast from that. Steps and partitions are fixed by
// absolute position. Each partition yields a softmax of its own, and these are folded together in order. So a query's
// result does not depend on its tile, nor on whether its partitions ran in one task or in several.
#pragma once

#include "formats.h"
#include "prefetch.h"
#include "rows.h"

namespace tune {
namespace {

constexpr int kLatentStepKeys = 48;
constexpr int kLatentPartitionKeys = 6 * kLatentStepKeys;
constexpr int kLatentStride = kMaxLatentWidth + 16;  // the excess spreads rows over cache sets, and pads the last tile
static_assert(kLatentStepKeys % kTileRows == 0 && kTileRows <= 16);

template <class Format>
typename Format::Element* latent_at(const PagedLatents& cache, int token, int position) {
  Byte* block = cache.data + cache.batch.blocks_of(token)[position / cache.block_size] * cache.block_stride_bytes;
  return reinterpret_cast<typename Format::Element*>(block) + position % cache.block_size * cache.width;
}

void cache_latents(const CacheLatents& op, int rows, Pool& pool) {
  const int width = op.cache.width;
  with_float_format(op.cache.dtype, [&]<class Format>(Format) {
    for_each_row(rows, width, pool, [&](int token) {
      typename Format::Element rounded[kLatentStride];
      for (int i = 0; i < width; i += kLanes) Format::write(rounded + i, load_first(op.latents.row(token) + i, width - i));
      std::memcpy(latent_at<Format>(op.cache, token, op.cache.batch.positions[token]), rounded, width * sizeof *rounded);
    });
  });
}

// One call of latent attention, with tiles of `Columns` vectors of queries.
template <int Columns>
class LatentAttender {
  static constexpr int kQueries = Columns * kLanes;
  using Lanes = Vec[Columns];  // a number for each query of a tile
  using Step = float[kLatentStepKeys][kLatentStride];

  // Queries of one request, numbered token * heads + head, against some partitions of its keys.
  struct Task {
    int first, queries;
    int keys;  // the end of those that any of them sees
    int first_key, end_key;
  };

  // A tile's softmax over some of its keys, not yet divided by the total weight.
  struct Softmax {
    Lanes top;    // the highest score, in powers of two
    Lanes total;  // of 2^(score - top)
    Lanes values[kLatentStride];
  };

 public:
  explicit LatentAttender(const LatentAttention& op) : op_(op), batch_(op.cache.batch), heads_(op.q.heads), size_(op.q.size) {}

  void run(int tokens, Pool& pool) const {
    int tiles = 0, partitions = 0;
    for_each_tile(tokens, [&](const Task& tile) {
      ++tiles;
      partitions += ceil_div(tile.keys, kLatentPartitionKeys);
    });
    // With too few tiles to balance the threads, each partition becomes a task.
    const bool split = partitions > tiles && pool.threads() > 1 && tiles < 4 * pool.threads();
    const int count = split ? partitions : tiles;
    const size_t saved_bytes = split ? sizeof(Softmax) * count : 0;
    Byte* scratch = pool.scratch(saved_bytes + sizeof(Task) * count);
    Softmax* saved = reinterpret_cast<Softmax*>(scratch);
    Task *tasks = reinterpret_cast<Task*>(scratch + saved_bytes), *end = tasks;
    for_each_tile(tokens, [&](const Task& tile) {
      const int stride = split ? kLatentPartitionKeys : tile.keys;
      for (int key = 0; key < tile.keys; key += stride)
        *end++ = {tile.first, tile.queries, tile.keys, key, lesser(tile.keys, key + stride)};
    });

    pool.run(count, [&](int i) {
      Softmax own;
      attend(tasks[i], split ? saved[i] : own);
      if (!split) finish(tasks[i], own);
    });
    if (!split) return;
    pool.run(count, [&](int i) {
      if (tasks[i].first_key) return;
      for (int next = i + 1; next < count && tasks[next].first_key; ++next) fold(saved[i], saved[next]);
      finish(tasks[i], saved[i]);
    });
  }

 private:
  template <class Body>
  void for_each_tile(int tokens, const Body& body) const {
    for (int begin = 0, end; begin < tokens; begin = end) {
      end = batch_.end_of_request(begin, tokens);
      for (int first = begin * heads_; first < end * heads_; first += kQueries) {
        const int queries = lesser(kQueries, end * heads_ - first), keys = batch_.positions[(first + queries - 1) / heads_] + 1;
        body(Task{first, queries, keys, 0, keys});
      }
    }
  }

  void attend(const Task& task, Softmax& result) const {
    alignas(kLineBytes) Lanes queries[kMaxLatentWidth];
    alignas(kLineBytes) Step step;
    Ints seen[Columns];
    transpose_queries(task, queries, seen);
    for (int first = task.first_key; first < task.end_key; first += kLatentPartitionKeys) {
      Softmax later;
      Softmax& part = first == task.first_key ? result : later;
      // The top is finite, so that a query that sees none of these keys gets no NaN from it.
      for (int c = 0; c < Columns; ++c) part.top[c] = splat(-__FLT_MAX__), part.total[c] = Vec{};
      std::memset(part.values, 0, round_up(size_, kTileRows) * sizeof(Lanes));
      for (int key = first; key < lesser(first + kLatentPartitionKeys, task.end_key); key += kLatentStepKeys) {
        const int keys = lesser(kLatentStepKeys, task.end_key - key);
        Lanes weights[kLatentStepKeys], shrink;
        widen(task.first / heads_, key, keys, step);
        for (int i = 0; i < keys; i += kTileRows) score(queries, step + i, weights + i);
        weigh(weights, key, keys, seen, part, shrink);
        for (int i = 0; i < size_; i += kTileRows) mix(weights, step[0] + i, keys, shrink, part.values + i);
      }
      if (first != task.first_key) fold(result, later);
    }
  }

  // Also gives the end of the keys that each query sees. Spare lanes repeat the last query.
  void transpose_queries(const Task& task, Lanes* queries, Ints* seen) const {
    float* to = reinterpret_cast<float*>(queries);
    int32_t ends[kQueries];
    for (int lane = 0; lane < kQueries; ++lane) {
      const int query = task.first + lesser(lane, task.queries - 1), token = query / heads_, head = query % heads_;
      const float *q = op_.q.head(token, head), *rotated = op_.rotated_q.head(token, head);
      for (int i = 0; i < size_; ++i) to[i * kQueries + lane] = q[i];
      for (int i = size_; i < op_.cache.width; ++i) to[i * kQueries + lane] = rotated[i - size_];
      ends[lane] = batch_.positions[token] + 1;
    }
    std::memcpy(seen, ends, sizeof ends);
  }

  // Fills the keys and their dimensions up to whole register tiles with zeros.
  void widen(int token, int first_key, int keys, Step& step) const {
    const int width = op_.cache.width, padded = greater(width, round_up(size_, kTileRows));
    with_float_format(op_.cache.dtype, [&]<class Format>(Format) {
      for (int key = 0; key < keys; ++key) {
        const auto* from = latent_at<Format>(op_.cache, token, first_key + key);
        for (int i = 0; i < padded; i += kLanes) store(step[key] + i, read_first<Format>(from + i, width - i));
      }
    });
    for (int key = keys; key < round_up(keys, kTileRows); ++key) std::memset(step[key], 0, width * sizeof(float));
  }

  // For kTileRows keys.
  __attribute__((noinline)) void score(const Lanes* queries, const float (*keys)[kLatentStride], Lanes* scores) const {
    Vec sums[kTileRows][Columns];
    TUNE_UNROLL for (int r = 0; r < kTileRows; ++r)
      TUNE_UNROLL for (int c = 0; c < Columns; ++c) sums[r][c] = Vec{};
    for (int i = 0, width = op_.cache.width; i < width; ++i)
      accumulate<Float32, kLatentStride>(sums, opaque(keys[0] + i), [&](int c) { return reinterpret_cast<const Byte*>(queries[i] + c); });
    TUNE_UNROLL for (int r = 0; r < kTileRows; ++r)
      TUNE_UNROLL for (int c = 0; c < Columns; ++c) scores[r][c] = sums[r][c];
  }

  // Turns a step's scores into weights, and finds the factor by which the earlier steps shrink.
  void weigh(Lanes* scores, int first_key, int keys, const Ints* seen, Softmax& part, Lanes& shrink) const {
    const float scale = op_.scale * kLog2E;
    for (int c = 0; c < Columns; ++c) {
      Vec top = part.top[c];
      for (int i = 0; i < keys; ++i) {
        scores[i][c] = first_key + i < seen[c] ? scores[i][c] * scale : splat(-kInfinity);
        top = greater(scores[i][c], top);
      }
      shrink[c] = exp2(part.top[c] - top);
      Vec total = part.total[c] * shrink[c];
      for (int i = 0; i < keys; ++i) {
        const Vec below = scores[i][c] - top;
        total += scores[i][c] = keep_nan(below, exp2(below));
      }
      part.top[c] = top;
      part.total[c] = total;
    }
  }

  // For kTileRows dimensions, of which `latents` points to the first key's first.
  __attribute__((noinline)) void mix(const Lanes* weights, const float* latents, int keys, const Lanes& shrink, Lanes* values) const {
    Vec sums[kTileRows][Columns];
    TUNE_UNROLL for (int r = 0; r < kTileRows; ++r)
      TUNE_UNROLL for (int c = 0; c < Columns; ++c) sums[r][c] = values[r][c] * shrink[c];
    int key = 0;
    do {
      accumulate<Float32, 1>(sums, opaque(latents + key * kLatentStride), [&](int c) { return reinterpret_cast<const Byte*>(weights[key] + c); });
    } while (++key < keys);
    TUNE_UNROLL for (int r = 0; r < kTileRows; ++r)
      TUNE_UNROLL for (int c = 0; c < Columns; ++c) values[r][c] = sums[r][c];
  }

  void fold(Softmax& into, const Softmax& next) const {
    Lanes mine, theirs;
    for (int c = 0; c < Columns; ++c) {
      const Vec both = greater(into.top[c], next.top[c]);
      mine[c] = exp2(into.top[c] - both);
      theirs[c] = exp2(next.top[c] - both);
      into.total[c] = fma(into.total[c], mine[c], next.total[c] * theirs[c]);
      into.top[c] = both;
    }
    for (int i = 0; i < size_; ++i)
      TUNE_UNROLL for (int c = 0; c < Columns; ++c) into.values[i][c] = fma(into.values[i][c], mine[c], next.values[i][c] * theirs[c]);
  }

  void finish(const Task& task, const Softmax& result) const {
    const float* values = reinterpret_cast<const float*>(result.values);
    for (int lane = 0; lane < task.queries; ++lane) {
      const float share = 1 / result.total[lane / kLanes][lane % kLanes];
      float* out = op_.out + size_t(task.first + lane) * size_;
      for (int i = 0; i < size_; ++i) out[i] = values[i * kQueries + lane] * share;
    }
  }

  const LatentAttention& op_;
  const TokenBatch& batch_;
  const int heads_;
  const int size_;  // of a latent
};

void latent_attention(const LatentAttention& op, int rows, Pool& pool) {
  // A step of decodes with few heads would leave a second vector empty.
  bool is_narrow = op.q.heads <= kLanes;
  for (int row = 1; is_narrow && row < rows; ++row) is_narrow = op.cache.batch.table_rows[row] != op.cache.batch.table_rows[row - 1];
  if (is_narrow) LatentAttender<1>(op).run(rows, pool);
  else LatentAttender<2>(op).run(rows, pool);
}

}  // namespace
}  // namespace tune
