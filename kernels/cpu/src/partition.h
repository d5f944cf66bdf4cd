// A partition: the run of a request's keys and values that attention takes at once.
#pragma once

#include "cache.h"
#include "prefetch.h"

namespace tune {
namespace {

constexpr int kPartitionKeys = 256;
constexpr int kPartitionPages = kPartitionKeys / kPageTokens;

// The pages of one partition. Entries outside its keys repeat the nearest page, to be read and ignored: a block
// that has left the window may have another owner.
struct Partition {
  int first_page() const { return first / kPageTokens; }
  int end_page() const { return ceil_div(keys, kPageTokens); }

  void repeat_nearest_pages() {
    for (int i = 0; i < first_page(); ++i) pages[i] = pages[first_page()];
    for (int i = end_page(); i < kPartitionPages; ++i) pages[i] = pages[end_page() - 1];
  }

  Byte* pages[kPartitionPages];
  int first;  // key of the first page within the window
  int keys;
};

// What to fetch while a partition is multiplied. Memory is fastest if it is asked for whole half pages, at an even
// pace, and shortly before their use. They are used in this order: the keys, the values, the next partition's keys.
class PagesAhead {
 public:
  // The values are read in `sweeps` passes over all pages, so the first pass uses pages faster than they are fetched.
  PagesAhead(const Partition& part, const Partition& next, size_t half_bytes, int sweeps)
      : part_(part), next_(next), half_bytes_(half_bytes), pages_(part.end_page() - part.first_page()),
        lead_(lesser(pages_, greater(kLeastLead, pages_ - pages_ / sweeps + 1))) {}

  int pages() const { return pages_; }

  // Returns the half page to fetch once `used` of them have been used.
  TUNE_INLINE const Byte* after(int used) const {
    const int half = used + lead_;
    if (half < pages_) return part_.pages[part_.first_page() + half];
    if (half < 2 * pages_) return part_.pages[part_.first_page() + half - pages_] + half_bytes_;
    return next_.pages[lesser(next_.first_page() + half - 2 * pages_, kPartitionPages - 1)];
  }

 private:
  static constexpr int kLeastLead = 4;
  const Partition &part_, &next_;
  const size_t half_bytes_;
  const int pages_, lead_;
};

// The scales of a partition's keys and values. A cache of floats has none.
template <class Format>
struct PartitionScales {
  void gather(const PageLayout<Format>&, const Partition&, const Partition&) {}
  void scale_scores(float*, int, int) const {}
  Vec scale_weights(Vec weights, int) const { return weights; }
};

template <class Format>
  requires kHasScales<Format>
struct PartitionScales<Format> {
  // Meanwhile the next partition's are fetched.
  void gather(const PageLayout<Format>& layout, const Partition& part, const Partition& next) {
    const size_t to_keys = layout.scales_offset(), to_values = to_keys + layout.half_bytes;
    for (int i = 0; i < kPartitionPages; ++i) {
      std::memcpy(of_keys + i * kPageTokens, part.pages[i] + to_keys, kPageTokens * sizeof(float));
      std::memcpy(of_values + i * kPageTokens, part.pages[i] + to_values, kPageTokens * sizeof(float));
      prefetch_near(next.pages[i] + to_keys);
      prefetch_near(next.pages[i] + to_values);
    }
  }

  TUNE_INLINE void scale_scores(float* scores, int first, int end) const {
    for (int i = first; i < end; i += kLanes) store(scores + i, load(scores + i) * load(of_keys + i));
  }

  // For the keys from `first`. A key that is not seen has the weight zero, and its scale may be a stale NaN.
  TUNE_INLINE Vec scale_weights(Vec weights, int first) const { return weights > 0.0f ? weights * load(of_values + first) : Vec{}; }

  alignas(kLineBytes) float of_keys[kPartitionKeys], of_values[kPartitionKeys];
};

// Gives the pages that attention's products read, in the format `Multiplied`. This one widens codes to bfloat16.
template <class Format, class Multiplied>
class PartitionReader {
 public:
  // The result lasts until the next call. Meanwhile the next partition is fetched.
  Partition read(const PageLayout<Format>& layout, const Partition& part, const Partition& next) {
    const size_t code_bytes = layout.scales_offset(), row_bytes = Format::kDepth * layout.token_bytes;
    Partition wide = part;
    for (int i = part.first_page(); i < part.end_page(); ++i) {
      const Byte *keys = part.pages[i], *values = keys + layout.half_bytes;
      Byte *wide_keys = wide.pages[i] = bytes_ + i * 4 * code_bytes, *wide_values = wide_keys + 2 * code_bytes;
      // A key cell's two halves are neighbours. A value cell's lie in two rows of cells, each of two tokens.
      for (size_t row = 0; row < code_bytes; row += row_bytes)
        for (size_t at = row; at < row + row_bytes; at += kVecBytes) {
          prefetch_far(next.pages[i] + at);
          prefetch_far(next.pages[i] + layout.half_bytes + at);
          widen_cell<Format>(keys + at, wide_keys + 2 * at, wide_keys + 2 * at + kVecBytes);
          widen_cell<Format>(values + at, wide_values + row + at, wide_values + row + at + row_bytes);
        }
    }
    wide.repeat_nearest_pages();
    return wide;
  }

 private:
  static_assert(std::is_same_v<Multiplied, BFloat16>);
  alignas(kLineBytes) Byte bytes_[2 * kPartitionKeys * kMaxHeadSize * sizeof(BFloat16::Element)];
};

// This one reads the cache in place.
template <class Format>
struct PartitionReader<Format, Format> {
  const Partition& read(const PageLayout<Format>&, const Partition& part, const Partition&) { return part; }
};

}  // namespace
}  // namespace tune
