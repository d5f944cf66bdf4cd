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

// Adds a step, whose cells are in registers, to a tile's sums. With `StoresRestored`, it also leaves the step at `restored`,
// in the type that the level multiplies.
template <bool StoresRestored = false, int Rows>
TUNE_INLINE void add_step(Vec (&sums)[Rows][2], const OperandOf<BFloat16>* x, Words left, Words right, Byte* restored = nullptr) {
  using Restored = BFloat16::Operand;
  constexpr int kCells = BFloat16::kDepth / Restored::kDepth;  // restored cells for each bfloat16 cell
  TUNE_UNROLL for (int i = 0; i < kCells; ++i) {
    const auto widened = [&](Words pairs) { return kCells == 1 ? Vec(pairs) : i ? second_bfloat16(pairs) : first_bfloat16(pairs); };
    const Vec cells[] = {widened(left), widened(right)};
    if constexpr (StoresRestored) store(restored + i * kStepBytes, cells[0]), store(restored + i * kStepBytes + kVecBytes, cells[1]);
    accumulate<Restored, kChunkInputs<BFloat16>>(sums, x + i, [&](int c) { return reinterpret_cast<const Byte*>(cells + c); });
  }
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

// The product for many rows. The first tile restores a slice as it multiplies it, and the others read that copy.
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

  void open(const Slice&) {}

  void multiply(const Slice& slice, int tile, const Activations* x, int rows, RowSums* totals, bool is_first) {
    const size_t stride = ceil_div(int(panels_.header_bytes + kBlockChunks * panels_.chunk_bytes), kBlockChunks * slice.tiles);
    const ChunksAhead ahead{slice.next + tile * stride * slice.chunks, stride};
    if (tile) return plain_.run(x, rows, restored_, slice.chunks, totals, is_first, ahead);
    with_constant<kRows>(rows, [&]<int Rows>(Constant<Rows>) { restore_and_multiply<Rows>(slice, x, totals, is_first, ahead); });
  }

 private:
  template <int Rows>
  __attribute__((noinline)) void restore_and_multiply(const Slice& slice, const Activations* x, RowSums* totals, bool is_first,
                                                      ChunksAhead ahead) {
    constexpr int kRestoredStep = kChunkBytes<Restored> / (2 * kChunkQuads);
    const HighBytes* patches = patches_;
    Vec sums[Rows][2];
    TUNE_UNROLL for (int r = 0; r < Rows; ++r)
      TUNE_UNROLL for (int c = 0; c < 2; ++c) sums[r][c] = is_first ? Vec{} : totals[r][c];
    const Byte* quad = slice.data;
    Byte* to = restored_;
    for (int left = slice.chunks; left > 0; left -= kBlockChunks) {
      const CompactHeader& header = header_at(quad);
      quad += sizeof header;
      for (int number = 0, quads = lesser(left, kBlockChunks) * kChunkQuads; number < quads; x += Rows) {
        ahead.chunk(quad);
        _Pragma("GCC unroll 1") for (int i = 0; i < kChunkInputs<BFloat16>; i += kQuadInputs, ++number, quad += kQuadBytes) {
          const HighBytes high = high_bytes(header, quad, number, patches);
          TUNE_UNROLL for (int step = 0; step < 2; ++step, to += kRestoredStep)
            add_step<true>(sums, opaque(x->values + i) + 2 * step, cell_of<0>(quad, high, step), cell_of<1>(quad, high, step), to);
        }
      }
    }
    TUNE_UNROLL for (int r = 0; r < Rows; ++r) totals[r][0] = sums[r][0], totals[r][1] = sums[r][1];
  }

  const Panels& panels_;
  const HighBytes* patches_;
  const Plain plain_;
  alignas(kLineBytes) Byte restored_[kSliceBlocks * kBlockBytes];
};

}  // namespace
}  // namespace tune
