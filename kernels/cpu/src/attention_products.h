// Attention's two products, for the rows of one register tile and the pages of one partition.
#pragma once

#include "partition.h"
#include "vecmath.h"

namespace tune {
namespace {

// The strides of a tile's buffers. The excess spreads their rows over the cache's sets, also where heads are small.
constexpr int kScoreStride = kPartitionKeys + 32;
constexpr int kQueryStride = kMaxHeadSize + 96;
constexpr int kValueStride = kMaxHeadSize + 64;

// A tile of few rows takes more columns, to have enough independent sums.
template <int Rows> constexpr int kColumns = 4 * Rows <= 2 * kTileRows - (kFewRegisters ? 0 : 4) ? 4 : 2;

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

  // Returns what turns the values into the result, if the softmax has one more score, which has no value.
  float share_beside(float sink) const {
    const float both = greater(top, sink), shrink = exp2(splat(top - both))[0];
    const Vec below = splat(sink - both);
    return shrink / (total * shrink + keep_nan(below, exp2(below))[0]);
  }

  alignas(kLineBytes) float values[kValueStride];
  float top;    // the highest score, in powers of two
  float total;  // of 2^(score - top); 0 if the query has seen no key
};

// The products with pages of one format.
template <class Format>
class AttentionProducts {
 public:
  static constexpr int kHeight = kOnAmx<Format> ? kAmxRows : kTileRows;  // the most rows
  using Operand = OperandOf<Format>;
  // Each of these is one row.
  using Query = Operand[kQueryStride];
  using Scores = float[kScoreStride];
  using Weights = Operand[kScoreStride];

  explicit AttentionProducts(int head_size) : layout_(head_size), size_(head_size) {}

  // scores = queries x keys. Meanwhile what follows is fetched.
  void score_all(const Query* queries, int rows, const Partition& part, const Partition& next, Scores* scores) const {
    if constexpr (kOnAmx<Format>) {
      for (int key = part.first; key < part.keys; key += kAmxColumns * kPageTokens) {
        const int pages = ceil_div(part.keys - key, kPageTokens);
        amx_product(pages, size_ / kPageTokens, queries, scores[0] + key, sizeof *scores, kVecBytes, [&](int step, int c) {
          const Byte* cells = part.pages[key / kPageTokens + c] + step * kPageCells * kVecBytes;
          for (int i = 0; i < kPageCells; ++i) prefetch_near(cells + i * kVecBytes + layout_.half_bytes);
          return cells;
        });
      }
    } else {
      with_constant<kHeight>(rows, [&]<int Rows>(Constant<Rows>) { score<Rows>(queries, part, pages_ahead<Rows>(part, next), scores); });
    }
  }

  // partials = weights x values. Meanwhile the next keys are fetched.
  void mix_all(const Weights* weights, int rows, const Partition& part, const Partition& next, Partial* partials) const {
    if constexpr (kOnAmx<Format>) {
      const int first_page = part.first_page(), pages = part.end_page() - first_page;
      const size_t stride = Format::kDepth * layout_.token_bytes;
      const auto* from_first = reinterpret_cast<const Weights*>(weights[0] + part.first);
      for (int i = 0; i < size_; i += kAmxColumns * kLanes) {
        amx_product((size_ - i) / kLanes, pages, from_first, partials->values + i, sizeof *partials, stride, [&](int step, int c) {
          const size_t at = (i / kLanes + c) * kVecBytes;
          for (int j = 0; j < kPageCells; ++j) prefetch_near(next.pages[first_page + step] + at + j * stride);
          return part.pages[first_page + step] + layout_.half_bytes + at;
        });
      }
    } else {
      with_constant<kHeight>(rows, [&]<int Rows>(Constant<Rows>) {
        constexpr int kWidth = kColumns<Rows> * kLanes;
        const PagesAhead ahead = pages_ahead<Rows>(part, next);
        int i = 0;
        for (; i + kWidth <= size_; i += kWidth) mix<Rows, kColumns<Rows>>(weights, part, ahead, i, partials);
        for (; i < size_; i += kLanes) mix<Rows, 1>(weights, part, ahead, i, partials);
      });
    }
  }

 private:
  // Up to kAmxColumns vectors of each row's sums, in steps of a page's depth. `cells` finds a step's cells for a column.
  template <class Row, class Cells>
  static TUNE_INLINE void amx_product(int columns, int steps, const Row* left, float* out,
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
  TUNE_INLINE PagesAhead pages_ahead(const Partition& part, const Partition& next) const {
    return {part, next, layout_.half_bytes, ceil_div(size_, kColumns<Rows> * kLanes)};
  }

  template <int Rows>
  __attribute__((noinline)) void score(const Query* queries, const Partition& part, const PagesAhead& ahead, Scores* scores) const {
    constexpr int Columns = kColumns<Rows>;
    const size_t strip_bytes = kLanes * layout_.token_bytes;
    for (int key = part.first / (Columns * kLanes) * (Columns * kLanes); key < part.keys; key += Columns * kLanes) {
      const Byte *strips[Columns], *fetched[Columns];
      TUNE_UNROLL for (int c = 0; c < Columns; ++c) {
        const unsigned first = key + c * kLanes, page = first / kPageTokens;
        const size_t in_page = first % kPageTokens * layout_.token_bytes;
        strips[c] = part.pages[page] + in_page;
        fetched[c] = ahead.after(greater(int(page) - part.first_page(), 0)) + in_page;
      }
      Vec sums[Rows][Columns];
      clear(sums);
      const Operand* q = queries[0];
      size_t at = 0;
      do {
        TUNE_UNROLL for (int c = 0; c < Columns; ++c) prefetch_near(fetched[c] + at);
        accumulate<Format, kQueryStride>(sums, q, [&](int c) { return strips[c] + at; });
        q += Format::kDepth;
      } while ((at += kVecBytes) < strip_bytes);
      TUNE_UNROLL for (int r = 0; r < Rows; ++r)
        TUNE_UNROLL for (int c = 0; c < Columns; ++c) store(scores[r] + key + c * kLanes, sums[r][c]);
    }
  }

  // For the dimensions from `first`.
  template <int Rows, int Columns>
  __attribute__((noinline)) void mix(const Weights* weights, const Partition& part, const PagesAhead& ahead, int first,
                                     Partial* partials) const {
    const size_t start = first / kLanes * kVecBytes, stride = Format::kDepth * layout_.token_bytes;
    Vec sums[Rows][Columns];
    clear(sums);
    const Byte *cells = nullptr, *fetched = nullptr;
    unsigned key = part.first;
    // The dimensions used so far, over all pages: the keys' whole size, and the values' up to `first`.
    unsigned used = (size_ + first) * ahead.pages();
    do {
      if (key % kPageTokens == 0) {
        cells = part.pages[key / kPageTokens] + layout_.half_bytes + start;
        fetched = ahead.after(used / size_) + used % size_ * kPageTokens * sizeof(typename Format::Element);
        used += Columns * kLanes;
      }
      TUNE_UNROLL for (int i = 0; i < Columns * kVecBytes; i += kLineBytes) prefetch_near(fetched + i);
      accumulate<Format, kScoreStride>(sums, opaque(weights[0] + key), [&](int c) { return cells + c * kVecBytes; });
      cells += stride, fetched += Columns * kVecBytes;
    } while ((key += Format::kDepth) < unsigned(part.keys));
    TUNE_UNROLL for (int r = 0; r < Rows; ++r)
      TUNE_UNROLL for (int c = 0; c < Columns; ++c) store(partials[r].values + first + c * kLanes, sums[r][c]);
  }

  template <int Rows, int Columns>
  static TUNE_INLINE void clear(Vec (&sums)[Rows][Columns]) {
    TUNE_UNROLL for (int r = 0; r < Rows; ++r)
      TUNE_UNROLL for (int c = 0; c < Columns; ++c) sums[r][c] = Vec{};
  }

  const PageLayout<Format> layout_;
  const int size_;  // the head size
};

}  // namespace
}  // namespace tune
