// Attention over the paged cache: one kernel for decode and prefill.
//
// A query is one head of one token. The queries of a request that share a KV head form tiles, and a
// tile meets the keys one partition at a time. Partitions are fixed by absolute position. Each yields
// a softmax of its own, and these are folded together in order. So a query's result does not depend
// on its tile, nor on whether its partitions ran in one task or in several.
#pragma once

#include "cache.h"
#include "prefetch.h"
#include "vecmath.h"

namespace tune {
namespace {

constexpr int kPartitionKeys = 256;
constexpr int kPartitionPages = kPartitionKeys / kPageTokens;
constexpr int kRowStride = 256 + 32;  // of a tile's buffers; the excess spreads rows over cache sets
static_assert(kRowStride >= kPartitionKeys && kRowStride >= kMaxHeadSize);

// A tile of few rows takes more columns, to have enough independent sums.
template <int Rows> constexpr int kColumns = 4 * Rows <= 2 * kTileRows - 4 ? 4 : 2;

constexpr int kAmxColumns = 4;
constexpr int kPageCells = kPageTokens / BFloat16::kDepth;

// A query's softmax over some of its keys, not yet divided by the total weight.
struct Partial {
  void fold(const Partial& next, int size) {
    if (next.total == 0) return;
    if (total == 0) {
      top = next.top, total = next.total;
      for (int i = 0; i < size; i += kLanes) store(values + i, load(next.values + i));
      return;
    }
    const float both = greater(top, next.top);
    const Vec shrink = exp2(splat(lesser(top, next.top) - both));
    const Ints leads = splat(top) == both;
    const Vec mine = leads ? splat(1) : shrink, theirs = leads ? shrink : splat(1);
    for (int i = 0; i < size; i += kLanes) store(values + i, fma(load(values + i), mine, load(next.values + i) * theirs));
    total = total * mine[0] + next.total * theirs[0];
    top = both;
  }

  alignas(kLineBytes) float values[kMaxHeadSize];
  float top;    // the highest score, in powers of two
  float total;  // of 2^(score - top); 0 if the query has seen no key
};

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

// The pages of one partition. Entries outside its keys repeat the nearest page, to be read and ignored: a block
// that has left the window may have another owner.
struct Partition {
  Byte* pages[kPartitionPages];
  int first;  // key of the first page within the window
  int keys;
};

// One call of attention, for a cache of one format.
template <class Format>
class Attender {
  static constexpr int kHeight = kOnAmx<Format> ? kAmxRows : kTileRows;
  using Operand = OperandOf<Format>;
  using Operands = Operand[kHeight][kRowStride];
  using Scores = float[kHeight][kRowStride];

 public:
  explicit Attender(const Attention& op)
      : op_(op), pages_(op.kv), size_(op.kv.head_size), group_(op.heads / op.kv.kv_heads), scale_(op.scale * kLog2E) {}

  void run(int tokens, Pool& pool) const {
    int tiles = 0, partitions = 0;
    for_each_tile(tokens, [&](const QueryTile& tile) { ++tiles, partitions += ceil_div(tile.keys - tile.start(), kPartitionKeys); });
    // With too few tiles to balance the threads, each partition becomes a task.
    const bool split = partitions > tiles && pool.threads() > 1 && tiles < 4 * pool.threads();
    const int count = split ? partitions : tiles;
    const size_t saved_bytes = split ? sizeof(Partial) * kHeight * count : 0;
    Byte* scratch = pool.scratch(saved_bytes + sizeof(Task) * count);
    Partial* saved = reinterpret_cast<Partial*>(scratch);
    Task *tasks = reinterpret_cast<Task*>(scratch + saved_bytes), *end = tasks;
    for_each_tile(tokens, [&](const QueryTile& tile) {
      const int stride = split ? kPartitionKeys : tile.keys;
      for (int key = tile.start(); key < tile.keys; key += stride) *end++ = {tile, key, lesser(tile.keys, key + stride)};
    });

    pool.run(count, [&](int i) {
      Partial own[kHeight];
      attend(tasks[i], tasks[lesser(i + 1, count - 1)], split ? saved + i * kHeight : own);
      if (!split) finish(tasks[i].tile, own);
    });
    for (int i = 0, head = 0; split && i < count; ++i) {
      const Task& task = tasks[i];
      if (task.first_key == task.tile.start()) head = i;
      else for (int r = 0; r < task.tile.rows; ++r) saved[head * kHeight + r].fold(saved[i * kHeight + r], size_);
      if (task.end_key == task.tile.keys) finish(task.tile, saved + head * kHeight);
    }
  }

 private:
  // Tiles that read the same keys follow each other.
  template <class Body>
  void for_each_tile(int tokens, const Body& body) const {
    for (int begin = 0, end; begin < tokens; begin = end) {
      for (end = begin + 1; end < tokens && op_.kv.table_rows[end] == op_.kv.table_rows[begin];) ++end;
      for (int kv_head = 0; kv_head < op_.kv.kv_heads; ++kv_head)
        for (int first = begin * group_; first < end * group_; first += kHeight) {
          const int rows = lesser(kHeight, end * group_ - first);
          const int last = op_.causal ? first + rows - 1 : end * group_ - 1;
          body(QueryTile{first, rows, kv_head, first_seen(first), position_of(last) + 1});
        }
    }
  }

  int position_of(int query) const { return op_.kv.positions[query / group_]; }
  int first_seen(int query) const { return op_.window ? greater(position_of(query) + 1 - op_.window, 0) : 0; }

  size_t offset_of(const QueryTile& tile, int row, size_t token_stride) const {
    const int query = tile.first + row;
    return query / group_ * token_stride + (tile.kv_head * group_ + query % group_) * size_;
  }

  Partition partition_of(const QueryTile& tile, int first_key) const {
    Partition part;
    part.keys = lesser(kPartitionKeys, tile.keys - first_key);
    const int count = ceil_div(part.keys, kPageTokens), gone = greater(tile.first_key - first_key, 0) / kPageTokens;
    pages_.list(tile.first / group_, first_key + gone * kPageTokens, tile.kv_head, count - gone, part.pages + gone);
    part.first = gone * kPageTokens;
    for (int i = 0; i < gone; ++i) part.pages[i] = part.pages[gone];
    for (int i = count; i < kPartitionPages; ++i) part.pages[i] = part.pages[count - 1];
    return part;
  }

  void attend(const Task& task, const Task& next_task, Partial* results) const {
    const QueryTile& tile = task.tile;
    alignas(kLineBytes) Operands queries, weights;
    alignas(kLineBytes) Scores scores;
    Partial partials[kHeight];
    int seen[kHeight];
    for (int r = 0; r < tile.rows; ++r) {
      const float* q = op_.q + offset_of(tile, r, op_.q_stride);
      for (int i = 0; i < size_; i += kLanes) Format::Operand::write(queries[r] + i, load(q + i));
      seen[r] = op_.causal ? position_of(tile.first + r) + 1 : tile.keys;
      results[r].total = 0;
    }
    const AmxShape<kOnAmx<Format>> shape(tile.rows, kPageTokens * sizeof(Operand));
    Partition part = partition_of(tile, task.first_key);
    for (int key = task.first_key; key < task.end_key; key += kPartitionKeys) {
      const Partition next = key + kPartitionKeys < task.end_key ? partition_of(tile, key + kPartitionKeys)
                                                                 : partition_of(next_task.tile, next_task.first_key);
      score_all(queries, tile.rows, part, scores);
      int visible[kHeight];
      for (int r = 0; r < tile.rows; ++r) visible[r] = lesser(seen[r] - key, part.keys);
      if (op_.cap || op_.slopes || op_.window)
        for (int r = 0; r < tile.rows; ++r) visible[r] = bend(scores[r], visible[r], tile, r, key);
      // Two passes, so that the slow reductions of different rows overlap.
      for (int r = 0; r < tile.rows; ++r) partials[r].top = mask(scores[r], visible[r]);
      for (int r = 0; r < tile.rows; ++r)
        partials[r].total = weigh(scores[r], visible[r], part.keys, partials[r].top, weights[r]);
      mix_all(weights, tile.rows, part, next, partials);
      for (int r = 0; r < tile.rows; ++r) results[r].fold(partials[r], size_);
      part = next;
    }
  }

  // scores = queries x keys. Meanwhile the partition's values are fetched.
  void score_all(const Operands& queries, int rows, const Partition& part, Scores& scores) const {
    if constexpr (kOnAmx<Format>) {
      for (int key = part.first; key < part.keys; key += kAmxColumns * kPageTokens) {
        const int pages = ceil_div(part.keys - key, kPageTokens);
        amx_product(pages, size_ / kPageTokens, queries, scores[0] + key, sizeof *scores, kVecBytes, [&](int step, int c) {
          const Byte* cells = part.pages[key / kPageTokens + c] + step * kPageCells * kVecBytes;
          for (int i = 0; i < kPageCells; ++i) prefetch_near(cells + i * kVecBytes + pages_.half_bytes);
          return cells;
        });
      }
    } else {
      with_constant<kHeight>(rows, [&]<int Rows>(Constant<Rows>) { score<Rows>(queries, part, scores); });
    }
  }

  // partials = weights x values. Meanwhile the next keys are fetched.
  void mix_all(const Operands& weights, int rows, const Partition& part, const Partition& next, Partial* partials) const {
    if constexpr (kOnAmx<Format>) {
      const int first_page = part.first / kPageTokens, pages = ceil_div(part.keys, kPageTokens) - first_page;
      const size_t stride = Format::kDepth * pages_.token_bytes;
      const auto* from_first = reinterpret_cast<const Operand(*)[kRowStride]>(weights[0] + part.first);
      for (int i = 0; i < size_; i += kAmxColumns * kLanes) {
        amx_product((size_ - i) / kLanes, pages, from_first, partials->values + i, sizeof *partials, stride, [&](int step, int c) {
          const size_t at = (i / kLanes + c) * kVecBytes;
          for (int j = 0; j < kPageCells; ++j) prefetch_near(next.pages[first_page + step] + at + j * stride);
          return part.pages[first_page + step] + pages_.half_bytes + at;
        });
      }
    } else {
      with_constant<kHeight>(rows, [&]<int Rows>(Constant<Rows>) {
        constexpr int kWidth = kColumns<Rows> * kLanes;
        int i = 0;
        for (; i + kWidth <= size_; i += kWidth) mix<Rows, kColumns<Rows>>(weights, part, next, i, partials);
        for (; i < size_; i += kLanes) mix<Rows, 1>(weights, part, next, i, partials);
      });
    }
  }

  // Up to kAmxColumns vectors of each row's sums, in steps of a page's depth. `cells` finds a step's cells for a column.
  template <class Cells>
  static TUNE_INLINE void amx_product(int columns, int steps, const Operand (*left)[kRowStride], float* out,
                                      size_t out_stride, size_t cell_stride, const Cells& cells) {
    with_constant<kAmxColumns>(lesser(columns, kAmxColumns), [&]<int Columns>(Constant<Columns>) {
      for_each_constant<Columns>([]<int C>(Constant<C>) { amx_clear<C>(); });
      for (int step = 0; step < steps; ++step) {
        amx_load<4>(*left + step * kPageTokens, sizeof *left);
        for_each_constant<Columns>([&]<int C>(Constant<C>) {
          amx_load<6 + C % 2>(cells(step, C), cell_stride);
          amx_dot_bfloat16<C, 4, 6 + C % 2>();
        });
      }
      for_each_constant<Columns>([&]<int C>(Constant<C>) { amx_store<C>(out + C * kLanes, out_stride); });
    });
  }

  template <int Rows>
  __attribute__((noinline)) void score(const Operands& queries, const Partition& part, Scores& scores) const {
    constexpr int Columns = kColumns<Rows>;
    const size_t to_values = pages_.half_bytes, strip_bytes = kLanes * pages_.token_bytes;
    for (int key = part.first / (Columns * kLanes) * (Columns * kLanes); key < part.keys; key += Columns * kLanes) {
      const Byte* strips[Columns];
      TUNE_UNROLL for (int c = 0; c < Columns; ++c) {
        const unsigned first = key + c * kLanes;
        strips[c] = part.pages[first / kPageTokens] + first % kPageTokens * pages_.token_bytes;
      }
      Vec sums[Rows][Columns];
      clear(sums);
      const Operand* q = queries[0];
      size_t at = 0;
      do {
        TUNE_UNROLL for (int c = 0; c < Columns; ++c) prefetch_near(strips[c] + at + to_values);
        accumulate<Format, kRowStride>(sums, q, [&](int c) { return strips[c] + at; });
        q += Format::kDepth;
      } while ((at += kVecBytes) < strip_bytes);
      TUNE_UNROLL for (int r = 0; r < Rows; ++r)
        TUNE_UNROLL for (int c = 0; c < Columns; ++c) store(scores[r] + key + c * kLanes, sums[r][c]);
    }
  }

  // Applies the cap, the slope and the window to scores that are not yet scaled. Returns 0 if none is left visible.
  int bend(float* scores, int visible, const QueryTile& tile, int row, int first_key) const {
    const int query = tile.first + row, hidden = first_seen(query) - first_key;
    if (hidden >= visible) return 0;
    const int first = greater(hidden, 0) / kLanes * kLanes;
    if (const float cap = op_.cap / op_.scale)
      for (int i = first; i < visible; i += kLanes) store(scores + i, tanh(load(scores + i) * (1 / cap)) * cap);
    if (op_.slopes) {
      const Vec slope = splat(op_.slopes[tile.kv_head * group_ + query % group_] / op_.scale);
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
  TUNE_INLINE float weigh(const float* scores, int visible, int keys, float top, Operand* weights) const {
    const Vec scale = splat(scale_), shift = splat(-top);
    Vec totals{};
    int i = 0;
    const auto weigh_vectors = [&]<int Count>(Constant<Count>) {
      for (; i + (Count - 1) * kLanes < visible; i += Count * kLanes) {
        Vec found[Count];
        TUNE_UNROLL for (int j = 0; j < Count; ++j)
          found[j] = exp2<sizeof(Operand) == sizeof(float)>(fma(load(scores + i + j * kLanes), scale, shift));
        TUNE_UNROLL for (int j = 0; j < Count; ++j) totals += found[j], Format::Operand::write(weights + i + j * kLanes, found[j]);
      }
    };
    weigh_vectors(Constant<4>{});
    weigh_vectors(Constant<1>{});
    for (; i < keys; i += kLanes) Format::Operand::write(weights + i, Vec{});
    return sum_of(totals);
  }

  // For the dimensions from `first`.
  template <int Rows, int Columns>
  __attribute__((noinline)) void mix(const Operands& weights, const Partition& part, const Partition& next, int first,
                                     Partial* partials) const {
    const size_t start = first / kLanes * kVecBytes, stride = Format::kDepth * pages_.token_bytes;
    Vec sums[Rows][Columns];
    clear(sums);
    const Byte *cells = nullptr, *ahead = nullptr;
    unsigned key = part.first;
    do {
      if (key % kPageTokens == 0) {
        cells = part.pages[key / kPageTokens] + pages_.half_bytes + start;
        ahead = next.pages[key / kPageTokens] + start;
      }
      TUNE_UNROLL for (int i = 0; i < Columns * kVecBytes; i += kLineBytes) prefetch_near(ahead + i);
      accumulate<Format, kRowStride>(sums, opaque(weights[0] + key), [&](int c) { return cells + c * kVecBytes; });
      cells += stride, ahead += stride;
    } while ((key += Format::kDepth) < unsigned(part.keys));
    TUNE_UNROLL for (int r = 0; r < Rows; ++r)
      TUNE_UNROLL for (int c = 0; c < Columns; ++c) store(partials[r].values + first + c * kLanes, sums[r][c]);
  }

  template <int Rows, int Columns>
  static TUNE_INLINE void clear(Vec (&sums)[Rows][Columns]) {
    TUNE_UNROLL for (int r = 0; r < Rows; ++r)
      TUNE_UNROLL for (int c = 0; c < Columns; ++c) sums[r][c] = Vec{};
  }

  void finish(const QueryTile& tile, const Partial* results) const {
    for (int r = 0; r < tile.rows; ++r) {
      float* out = op_.out + offset_of(tile, r, size_t(op_.heads) * size_);
      const float share = 1 / results[r].total;
      for (int i = 0; i < size_; i += kLanes) store(out + i, load(results[r].values + i) * share);
    }
  }

  const Attention& op_;
  const Pages<Format> pages_;
  const int size_;   // the head size
  const int group_;  // query heads for each KV head
  const float scale_;
};

void attention(const Attention& op, int rows, Pool& pool) {
  with_float_format(op.kv.dtype, [&]<class Format>(Format) { Attender<Format>(op).run(rows, pool); });
}

}  // namespace
}  // namespace tune
