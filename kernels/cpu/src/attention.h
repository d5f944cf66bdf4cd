// Attention over the paged cache: one kernel for decode and prefill.
//
// A query is one head of one token. The queries of a request that share a KV head form tiles, and a
// tile meets the keys one partition at a time. Partitions are fixed by absolute position. Each yields
// a softmax of its own, and these are folded together in order. So a query's result does not depend
// on its tile, nor on whether its partitions ran in one task or in several.
//
// The products with a quantized cache are over its codes. A key's scale then multiplies its score, and a
// value's scale its weight.
#pragma once

#include "attention_products.h"

namespace tune {
namespace {

// A level that multiplies bfloat16 is so quick at it that codes are first widened to that, once for several register
// tiles. The other levels widen codes in registers.
template <class Format> constexpr bool kIsWidened = kHasScales<Format> && std::is_same_v<BFloat16::Operand, BFloat16>;
constexpr int kPassesPerWidening = 4;

// Queries of one request that share a KV head. They are numbered token * (heads per KV head) + head.
struct QueryTile {
  int first, rows, kv_head;
  int first_key;  // seen by its first query
  int keys;       // the end of those seen by its last

  int start() const { return first_key / kPartitionKeys * kPartitionKeys; }
};

// One thread's unit of work: a tile of queries against some partitions of its keys.
struct Task {
  QueryTile tile;
  int first_key, end_key;
};

// One call of attention, for a cache of one format.
template <class Format>
class Attender {
  using Multiplied = std::conditional_t<kIsWidened<Format>, BFloat16, Format>;
  using Products = AttentionProducts<Multiplied>;
  using Operand = typename Products::Operand;
  using Query = typename Products::Query;
  using Weights = typename Products::Weights;
  static constexpr int kPassRows = Products::kHeight;
  static constexpr int kHeight = kPassRows * (kIsWidened<Format> ? kPassesPerWidening : 1);  // of a tile

 public:
  explicit Attender(const Attention& op)
      : op_(op), pages_(op.kv), products_(op.kv.head_size), size_(op.kv.head_size), group_(op.heads / op.kv.kv_heads),
        scale_(op.scale * kLog2E) {}

  void run(int tokens, Pool& pool) const {
    int tiles = 0, partitions = 0, height = 0;
    for_each_tile(tokens, [&](const QueryTile& tile) {
      ++tiles;
      partitions += ceil_div(tile.keys - tile.start(), kPartitionKeys);
      height = greater(height, tile.rows);
    });
    // With too few tiles to balance the threads, each partition becomes a task.
    const bool split = partitions > tiles && pool.threads() > 1 && tiles < 4 * pool.threads();
    const int count = split ? partitions : tiles;
    const size_t saved_bytes = split ? sizeof(Partial) * height * count : 0;
    Byte* scratch = pool.scratch(saved_bytes + sizeof(Task) * count);
    Partial* saved = reinterpret_cast<Partial*>(scratch);
    Task *tasks = reinterpret_cast<Task*>(scratch + saved_bytes), *end = tasks;
    for_each_tile(tokens, [&](const QueryTile& tile) {
      const int stride = split ? kPartitionKeys : tile.keys;
      for (int key = tile.start(); key < tile.keys; key += stride) *end++ = {tile, key, lesser(tile.keys, key + stride)};
    });

    pool.run(count, [&](int i) {
      Partial own[kHeight];
      attend(tasks[i], tasks[lesser(i + 1, count - 1)], split ? saved + i * height : own);
      if (!split) finish(tasks[i].tile, own);
    });
    for (int i = 0, head = 0; split && i < count; ++i) {
      const Task& task = tasks[i];
      if (task.first_key == task.tile.start()) head = i;
      else for (int r = 0; r < task.tile.rows; ++r) saved[head * height + r].fold(saved[i * height + r], size_);
      if (task.end_key == task.tile.keys) finish(task.tile, saved + head * height);
    }
  }

 private:
  // Tiles that read the same keys follow each other.
  template <class Body>
  void for_each_tile(int tokens, const Body& body) const {
    for (int begin = 0, end; begin < tokens; begin = end) {
      end = op_.kv.batch.end_of_request(begin, tokens);
      for (int kv_head = 0; kv_head < op_.kv.kv_heads; ++kv_head)
        for (int first = begin * group_; first < end * group_; first += kHeight) {
          const int rows = lesser(kHeight, end * group_ - first);
          const int last = op_.causal ? first + rows - 1 : end * group_ - 1;
          body(QueryTile{first, rows, kv_head, first_seen(first), position_of(last) + 1});
        }
    }
  }

  int position_of(int query) const { return op_.kv.batch.positions[query / group_]; }
  int first_seen(int query) const { return op_.window ? greater(position_of(query) + 1 - op_.window, 0) : 0; }

  size_t offset_of(const QueryTile& tile, int row, size_t token_stride) const {
    const int query = tile.first + row;
    return query / group_ * token_stride + (tile.kv_head * group_ + query % group_) * size_;
  }

  Partition partition_of(const QueryTile& tile, int first_key) const {
    Partition part;
    part.keys = lesser(kPartitionKeys, tile.keys - first_key);
    part.first = greater(tile.first_key - first_key, 0) / kPageTokens * kPageTokens;
    const int gone = part.first_page();
    pages_.list(tile.first / group_, first_key + part.first, tile.kv_head, part.end_page() - gone, part.pages + gone);
    part.repeat_nearest_pages();
    return part;
  }

  void attend(const Task& task, const Task& next_task, Partial* results) const {
    const QueryTile& tile = task.tile;
    alignas(kLineBytes) Query queries[kHeight];
    PartitionReader<Format, Multiplied> reader;
    PartitionScales<Format> scales;
    int seen[kHeight];
    for (int r = 0; r < tile.rows; ++r) {
      const float* q = op_.q + offset_of(tile, r, op_.q_stride);
      for (int i = 0; i < size_; i += kLanes) Multiplied::Operand::write(queries[r] + i, load(q + i));
      seen[r] = op_.causal ? position_of(tile.first + r) + 1 : tile.keys;
      results[r].total = 0;
    }
    const AmxShape<kOnAmx<Multiplied>> shape(lesser(tile.rows, kPassRows), kPageTokens * sizeof(Operand));
    Partition part = partition_of(tile, task.first_key);
    for (int key = task.first_key; key < task.end_key; key += kPartitionKeys) {
      const Partition next = key + kPartitionKeys < task.end_key ? partition_of(tile, key + kPartitionKeys)
                                                                 : partition_of(next_task.tile, next_task.first_key);
      scales.gather(pages_, part, next);
      Partition read = reader.read(pages_, part, next);
      for (int row = 0; row < tile.rows; row += kPassRows) {
        const int rows = lesser(kPassRows, tile.rows - row);
        read.keys = lesser(part.keys, seen[row + rows - 1] - key);
        if (read.keys <= read.first) continue;
        const Pass pass{tile.first + row, rows, tile.kv_head, key, queries + row, seen + row};
        run_pass(pass, read, kIsWidened<Format> ? read : next, scales, results + row);
      }
      part = next;
    }
  }

  // Those queries of a tile that one register tile holds, and the partition that they meet.
  struct Pass {
    int first, rows, kv_head;
    int first_key;
    const Query* queries;
    const int* seen;  // for each query, the end of the keys that it sees
  };

  // Folds a partition into the queries' results. Meanwhile `next` is fetched.
  TUNE_INLINE void run_pass(const Pass& pass, const Partition& part, const Partition& next,
                            const PartitionScales<Format>& scales, Partial* results) const {
    alignas(kLineBytes) Weights weights[kPassRows];
    alignas(kLineBytes) typename Products::Scores scores[kPassRows];
    Partial partials[kPassRows];
    int visible[kPassRows];
    products_.score_all(pass.queries, pass.rows, part, scores);
    for (int r = 0; r < pass.rows; ++r) {
      visible[r] = lesser(pass.seen[r] - pass.first_key, part.keys);
      scales.scale_scores(scores[r], part.first, visible[r]);
    }
    if (op_.cap || op_.slopes || op_.window)
      for (int r = 0; r < pass.rows; ++r) visible[r] = bend(scores[r], visible[r], pass.first + r, pass.kv_head, pass.first_key);
    // Two loops, so that the slow reductions of different rows overlap.
    for (int r = 0; r < pass.rows; ++r) partials[r].top = mask(scores[r], visible[r]);
    for (int r = 0; r < pass.rows; ++r)
      partials[r].total = weigh(scores[r], visible[r], part.keys, partials[r].top, scales, weights[r]);
    products_.mix_all(weights, pass.rows, part, next, partials);
    for (int r = 0; r < pass.rows; ++r) results[r].fold(partials[r], size_);
  }

  // Applies the cap, the slope and the window to scores that are not yet scaled. Returns 0 if none is left visible.
  int bend(float* scores, int visible, int query, int kv_head, int first_key) const {
    const int hidden = first_seen(query) - first_key;
    if (hidden >= visible) return 0;
    const int first = greater(hidden, 0) / kLanes * kLanes;
    if (const float cap = op_.cap / op_.scale)
      for (int i = first; i < visible; i += kLanes) store(scores + i, tanh(load(scores + i) * (1 / cap)) * cap);
    if (op_.slopes) {
      const Vec slope = splat(op_.slopes[kv_head * group_ + query % group_] / op_.scale);
      const Ints distances = lane_numbers() + (first_key - position_of(query));
      for (int i = first; i < visible; i += kLanes) store(scores + i, fma(to_float(distances + i), slope, load(scores + i)));
    }
    for (int i = 0; i < first; i += kLanes) store(scores + i, splat(-kInfinity));
    store(scores + first, lane_numbers() < hidden - first ? splat(-kInfinity) : load(scores + first));
    return visible;
  }

  // Hides the scores after the first `visible` within their vector, and returns the highest of the others.
  TUNE_INLINE float mask(float* scores, int visible) const {
    if (visible <= 0) return 0;
    const int edge = (visible - 1) / kLanes * kLanes;
    Vec even = lane_numbers() < visible - edge ? load(scores + edge) : splat(-kInfinity), odd = even;
    store(scores + edge, even);
    for (int i = 0; i < edge; i += 2 * kLanes)
      even = greater(even, load(scores + i)), odd = greater(odd, load(scores + i + kLanes));
    return max_of(greater(even, odd)) * scale_;
  }

  // Weighs the first `visible` scores, gives zero weight to the rest of the `keys`, and returns the total.
  TUNE_INLINE float weigh(const float* scores, int visible, int keys, float top, const PartitionScales<Format>& scales,
                          Operand* weights) const {
    const Vec scale = splat(scale_), shift = splat(-top);
    Vec totals{};
    int i = 0;
    const auto weigh_vectors = [&]<int Count>(Constant<Count>) {
      for (; i + (Count - 1) * kLanes < visible; i += Count * kLanes) {
        Vec found[Count];
        TUNE_UNROLL for (int j = 0; j < Count; ++j)
          found[j] = exp2<sizeof(Operand) == sizeof(float)>(fma(load(scores + i + j * kLanes), scale, shift));
        TUNE_UNROLL for (int j = 0; j < Count; ++j) {
          totals += found[j];
          Multiplied::Operand::write(weights + i + j * kLanes, scales.scale_weights(found[j], i + j * kLanes));
        }
      }
    };
    weigh_vectors(Constant<4>{});
    weigh_vectors(Constant<1>{});
    for (; i < keys; i += kLanes) Multiplied::Operand::write(weights + i, Vec{});
    return sum_of(totals);
  }

  void finish(const QueryTile& tile, const Partial* results) const {
    for (int r = 0; r < tile.rows; ++r) {
      float* out = op_.out + offset_of(tile, r, size_t(op_.heads) * size_);
      const int head = tile.kv_head * group_ + (tile.first + r) % group_;
      const float share = op_.sinks ? results[r].share_beside(op_.sinks[head] * kLog2E) : 1 / results[r].total;
      for (int i = 0; i < size_; i += kLanes) store(out + i, load(results[r].values + i) * share);
    }
  }

  const Attention& op_;
  const Pages<Format> pages_;
  const Products products_;
  const int size_;   // the head size
  const int group_;  // query heads for each KV head
  const float scale_;
};

void attention(const Attention& op, int rows, Pool& pool) {
  with_cache_format(op.kv.dtype, [&]<class Format>(Format) { Attender<Format>(op).run(rows, pool); });
}

}  // namespace
}  // namespace tune
