// The layout of the KV cache, and the op that rotates queries and keys and writes to it.
//
// A page holds 16 tokens of one KV head, laid out as the right-hand side of attention's two products:
//
//   keys    [token / kLanes][dimension / kDepth] cells, a lane for each token
//   values  [token / kDepth][dimension / kLanes] cells, a lane for each dimension
//
// In a quantized cache, the keys are followed by their 16 scales, and so are the values.
// A layer's cache is [block][page of the block][KV head] pages, and its blocks may lie apart.
#pragma once

#include "amx.h"
#include "cache_codes.h"
#include "rows.h"

namespace tune {
namespace {

// The distances within a page.
template <class Format>
struct PageLayout {
  explicit PageLayout(int head_size)
      : token_bytes(head_size * sizeof(typename Format::Element)),
        half_bytes(kPageTokens * (token_bytes + (kHasScales<Format> ? sizeof(float) : 0))) {}

  // From the keys or the values to their scales.
  size_t scales_offset() const { return kPageTokens * token_bytes; }

  size_t token_bytes;  // of one key or one value, without its scale
  size_t half_bytes;   // from a page's keys to its values
};

// Finds the pages of a layer's cache through the block tables.
template <class Format>
struct Pages : PageLayout<Format> {
  explicit Pages(const PagedKV& cache) : PageLayout<Format>(cache.head_size), kv(cache) {}

  // Finds `count` pages from the one with `position`, of the request that batch row `token` belongs to.
  void list(int token, int position, int kv_head, int count, Byte** pages) const {
    const int32_t* block = kv.batch.blocks_of(token) + position / kv.block_size;
    const size_t pages_per_block = kv.block_size / kPageTokens;
    size_t page = position % kv.block_size / kPageTokens;
    for (int i = 0; i < count; ++i) {
      pages[i] = kv.data + *block * kv.block_stride_bytes + (page * kv.kv_heads + kv_head) * 2 * this->half_bytes;
      if (++page == pages_per_block) page = 0, ++block;
    }
  }

  const PagedKV& kv;
};

// It may overwrite the key and the value.
template <class Format>
void write_token(const Pages<Format>& pages, int token, int kv_head, float* key, float* value, bool last) {
  using Element = typename Format::Element;
  const int position = pages.kv.batch.positions[token], offset = position % kPageTokens;
  const int lane = offset % kLanes, term = offset % Format::kDepth;
  Byte* page;
  pages.list(token, position, kv_head, 1, &page);
  Byte* keys = page + (offset - lane) * pages.token_bytes;
  Byte* cell = page + pages.half_bytes + (offset - term) * pages.token_bytes;
  if constexpr (kHasScales<Format>) {
    Byte* scale = page + pages.scales_offset() + offset * sizeof(float);
    store(scale, scale_down<Format>(key, pages.kv.head_size));
    store(scale + pages.half_bytes, scale_down<Format>(value, pages.kv.head_size));
  } else if (last) {
    // Attention multiplies the rest of the cell by zero, and on AMX the rest of the page. That would not cancel an
    // infinity that the block's previous owner left there.
    const int first = round_up(offset, Format::kDepth), end = round_up(offset + 1, kOnAmx<Format> ? kPageTokens : Format::kDepth);
    std::memset(page + pages.half_bytes + first * pages.token_bytes, 0, (end - first) * pages.token_bytes);
  }
  for (int i = 0; i < pages.kv.head_size; i += kLanes, cell += kVecBytes) {
    write_terms<Format>(keys, 1, lane, i, load(key + i));
    Element elements[kLanes];
    Format::write(elements, load(value + i));
    for (int j = 0; j < kLanes; ++j) store(cell + Format::place(j, term) * sizeof(Element), elements[j]);
  }
}

void rope_and_cache(const RopeAndCache& op, int rows, Pool& pool) {
  const PagedKV& kv = op.kv;
  const int size = kv.head_size, width = (op.heads + 2 * kv.kv_heads) * size;
  const int32_t* rope_rows = op.rope_rows ? op.rope_rows : kv.batch.positions;
  with_cache_format(kv.dtype, [&]<class Format>(Format) {
    const Pages<Format> pages(kv);
    for_each_row(rows, width, pool, [&](int token) {
      float* q = op.qkv + size_t(token) * width;
      float *k = q + op.heads * size, *v = k + kv.kv_heads * size;
      const bool last = token + 1 == rows || kv.batch.table_rows[token + 1] != kv.batch.table_rows[token];
      for (int head = 0; head < op.heads + kv.kv_heads; ++head) {
        if (op.gains) normalise_head(q + head * size, op.gains + (head >= op.heads) * size, op.eps, size);
        if (op.rope) rotate_head(q + head * size, op.rope + size_t(rope_rows[token]) * size, size / 2, size / 2);
      }
      for (int head = 0; head < kv.kv_heads; ++head) write_token(pages, token, head, k + head * size, v + head * size, last);
    });
  });
}

}  // namespace
}  // namespace tune
