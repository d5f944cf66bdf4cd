// The products with compact bfloat16 weights. They take the same terms in the same order as that with plain ones.
#pragma once

#include "compact_layout.h"
#include "streams.h"

namespace tune {
namespace {

// Without a byte shuffle, restoring takes longer than reading. AMX would need every weight restored to memory first.
#if defined(TUNE_AVX2) || defined(TUNE_AVX512) || defined(TUNE_NEON) || defined(TUNE_EMULATE_WIDE)
constexpr bool kPrefersCompact = !kHasAmx;
#else
constexpr bool kPrefersCompact = false;
#endif

// Adds a step to a tile's sums, as `accumulate` does for cells in memory.
template <int Rows>
TUNE_INLINE void add_step(Vec (&sums)[Rows][2], const OperandOf<BFloat16>* x, Words left, Words right) {
  constexpr int kRowStride = kChunkInputs<BFloat16>;
#ifdef TUNE_BFLOAT16_DOT
  TUNE_UNROLL for (int r = 0; r < Rows; ++r) {
    const Words factors = splat_word(load<uint32_t>(x + r * kRowStride));
    sums[r][0] = dot_bfloat16(left, factors, sums[r][0]);
    sums[r][1] = dot_bfloat16(right, factors, sums[r][1]);
  }
#else
  TUNE_UNROLL for (int i = 0; i < 2; ++i) {
    const Vec terms[] = {i ? second_bfloat16(left) : first_bfloat16(left), i ? second_bfloat16(right) : first_bfloat16(right)};
    TUNE_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(x[r * kRowStride + i]);
      TUNE_UNROLL for (int c = 0; c < 2; ++c) add_product(sums[r][c], terms[c], factor);
    }
  }
#endif
}

// The product for a few rows, which restores the weights in registers.
struct CompactStreams {
  using Activations = Staged<BFloat16>;
  static constexpr int kRows = lesser(kTileRows, kMostStreamRows);

  // As many panels as leave a tile's sums in registers.
  static constexpr int most_panels(int rows) {
    const int fitting = (kFewRegisters ? 4 : 8) / rows;
    return fitting ? lesser(Streams::kMost, fitting) : 1;
  }

  template <int Rows>
  static TUNE_INLINE void multiply(const Activations* x, const Panels& panels, const Streams& streams, StreamSums* totals) {
    with_constant<most_panels(Rows)>(streams.count, [&]<int Count>(Constant<Count>) {
      multiply_panels<Rows, Count>(x, panels, streams, totals);
    });
  }

 private:
  template <int Rows, int Count>
  static __attribute__((noinline)) void multiply_panels(const Activations* x, const Panels& panels, const Streams streams,
                                                        StreamSums* totals) {
    const HighBytes* patches = patches_of(panels);
    Vec sums[Count][Rows][2] = {};
    const Byte* quad = streams.first;
    for (int left = panels.chunks * kChunkQuads; left > 0; left -= kBlockQuads) {
      const Byte* block = quad;
      const auto header = [&](int s) -> const CompactHeader& { return header_at(block + s * streams.stride); };
      uint64_t patched = 0;
      TUNE_UNROLL for (int s = 0; s < Count; ++s) {
        patched |= header(s).patched;
        prefetch_near(reinterpret_cast<const Byte*>(patches + header(s).first_patch));
        prefetch_near(reinterpret_cast<const Byte*>(patches + header(s).first_patch + 1));
      }
      quad += sizeof(CompactHeader);
      const int quads = lesser(left, kBlockQuads);
      _Pragma("GCC unroll 1") for (int number = 0; number < quads; ++number, quad += kQuadBytes, patched >>= 1) {
        const auto* values = x[unsigned(number) / kChunkQuads * Rows].values + unsigned(number) % kChunkQuads * kQuadInputs;
        const auto add_quads = [&](bool may_have_patch) __attribute__((always_inline)) {
          TUNE_UNROLL for (int s = 0; s < Count; ++s) {
            const Byte* own = quad + s * streams.stride;
            Streams::request_beyond<kQuadBytes>(own);
            const HighBytes high = may_have_patch ? high_bytes(header(s), own, number, patches) : looked_up(header(s), own);
            TUNE_UNROLL for (int step = 0; step < 2; ++step)
              add_step(sums[s], opaque(values) + 2 * step, cell_of<0>(own, high, step), cell_of<1>(own, high, step));
          }
        };
        if (__builtin_expect(patched & 1, 0)) add_quads(true);
        else add_quads(false);
      }
      x += kBlockQuads / kChunkQuads * Rows;
    }
    TUNE_UNROLL for (int s = 0; s < Count; ++s)
      TUNE_UNROLL for (int r = 0; r < Rows; ++r) totals[s][r][0] = sums[s][r][0], totals[s][r][1] = sums[s][r][1];
  }
};

// The product for many rows. It restores a slice once for all tiles, in the type that the level multiplies.
class CompactProduct {
  using Restored = BFloat16::Operand;
  using Plain = PlainProduct<Restored, false>;
  static constexpr int kBlockChunks = kBlockQuads / kChunkQuads;
  static constexpr int kBlockBytes = kBlockChunks * kChunkBytes<Restored>;
  static constexpr int kSliceBlocks = ceil_div(16 << 10, kBlockBytes);  // so that it stays in the L1 cache

 public:
  using Activations = Plain::Activations;
  static constexpr int kRows = Plain::kRows;
  static constexpr int kSliceMultiple = kBlockChunks;
  static int slices(const Panels& panels, int) { return ceil_div(panels.chunks, kSliceBlocks * kBlockChunks); }

  CompactProduct(const Panels& panels, int rows) : panels_(panels), patches_(patches_of(panels)), plain_(panels, rows) {}

  void open(const Slice& slice) {
    const Byte* block = slice.data;
    Byte* to = restored_;
    for (int left = slice.chunks; left > 0; left -= kBlockChunks, block += stored_bytes(kBlockChunks), to += kBlockBytes) {
      for_each_step(block, lesser(left, kBlockChunks), patches_, [to](int step, Words left, Words right) {
        if constexpr (std::is_same_v<Restored, BFloat16>) {
          store(to + step * kStepBytes, left), store(to + step * kStepBytes + kVecBytes, right);
        } else {
          Vec* cells = reinterpret_cast<Vec*>(to) + 4 * step;
          cells[0] = first_bfloat16(left), cells[1] = first_bfloat16(right);
          cells[2] = second_bfloat16(left), cells[3] = second_bfloat16(right);
        }
      });
    }
  }

  void multiply(const Slice& slice, int tile, const Activations* x, int rows, RowSums* totals, bool is_first) const {
    const size_t stride = ceil_div(int(stored_bytes(kBlockChunks)), kBlockChunks * slice.tiles);
    plain_.run(x, rows, restored_, slice.chunks, totals, is_first, ChunksAhead{slice.next + tile * stride * slice.chunks, stride});
  }

 private:
  size_t stored_bytes(int chunks) const { return panels_.header_bytes + chunks * panels_.chunk_bytes; }

  const Panels& panels_;
  const HighBytes* patches_;
  const Plain plain_;
  alignas(kLineBytes) Byte restored_[kSliceBlocks * kBlockBytes];
};

}  // namespace
}  // namespace tune
