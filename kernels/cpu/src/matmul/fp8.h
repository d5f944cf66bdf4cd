// The product with FP8 weights. A slice is widened to 16 bits, which is exact, and multiplied as such weights are.
//
// So activations keep their precision. Each group is summed apart, and then added with its scale.
#pragma once

#include "plain.h"
#include "scales.h"

namespace tune {
namespace {

// FP8 codes are stored in the order of this format's cells, and stand for their value over kE4m3Factor.
#ifdef TUNE_BFLOAT16_DOT
using WideFp8 = BFloat16;
#else
using WideFp8 = Float16;
#endif

// Widens the codes of one cell.
TUNE_INLINE void widen_cell(const Byte* codes, uint16_t* to) {
#if defined(TUNE_AVX2)
  // A whole vector at once, since a single stream spends a third of its time here.
  const __m256i extended = _mm256_cvtepi8_epi16(load<__m128i>(codes));
  store(to, _mm256_slli_epi16(extended, 7) & _mm256_set1_epi16(int16_t(0xbf80)));
#else
  TUNE_UNROLL for (int i = 0; i < 2 * kLanes; i += kLanes) {
    const Halves bits = e4m3_as_float16(load<Quarters>(codes + i));
    store(to + i, std::is_same_v<WideFp8, Float16> ? bits : to_bfloat16(from_float16(bits)));
  }
#endif
}

inline Panels fp8_panels(const Matrix& matrix) {
  return {matrix, kChunkInputs<WideFp8>, 8, Header(matrix.quantization).bytes()};
}

class Fp8Product {
  using Wide = PlainProduct<WideFp8, kOnAmx<WideFp8>>;
  static constexpr int kChunk = kChunkInputs<WideFp8>;
  static constexpr int kSliceInputs = 4096 / kLanes;  // 16 KiB when widened

 public:
  using Activations = Wide::Activations;
  static constexpr int kRows = Wide::kRows;
  static constexpr int kSliceMultiple = kBlockInputs / kChunk;
  static int slices(const Panels& panels, int) { return ceil_div(panels.matrix.inputs, kSliceInputs); }

  Fp8Product(const Panels& panels, int rows) : panels_(panels), wide_(panels, rows) {}

  void open(const Slice& slice) {
    const Header header(panels_.matrix.quantization);
    const int group_size = panels_.matrix.quantization.group_size;
    const Byte* w = slice.data;
    uint16_t* to = widened_;
    for (int chunk = 0; chunk < slice.chunks; chunk += kSliceMultiple) {
      if (group_size) header.read(w, 0, groups_ + chunk * kChunk / group_size);
      w += panels_.header_bytes;
      const Byte* end = w + lesser(kSliceMultiple, slice.chunks - chunk) * panels_.chunk_bytes;
      for (; w != end; w += 4 * kPanelOutputs, to += 4 * kPanelOutputs)
        TUNE_UNROLL for (int i = 0; i < 4 * kPanelOutputs; i += kPanelOutputs) widen_cell(w + i, to + i);
    }
  }

  void multiply(const Slice& slice, int tile, const Activations* x, int rows, RowSums* totals, bool is_first) const {
    const size_t stride = ceil_div(int(panels_.chunk_bytes + panels_.header_bytes / kSliceMultiple), slice.tiles);
    const auto run = [&](int first, int chunks, RowSums* sums, bool from_zero) {
      const ChunksAhead ahead{slice.next + (tile * slice.chunks + first) * stride, stride};
      const auto* w = reinterpret_cast<const Byte*>(widened_ + first * kChunk * kPanelOutputs);
      wide_.run(x + first * rows, rows, w, chunks, sums, from_zero, ahead);
    };
    const int group_chunks = panels_.matrix.quantization.group_size / kChunk;
    if (!group_chunks) return run(0, slice.chunks, totals, is_first);
    for (int r = 0; is_first && r < rows; ++r) totals[r][0] = totals[r][1] = Vec{};
    for (int first = 0, group = 0; first < slice.chunks; first += group_chunks, ++group) {
      RowSums sums[kRows];
      run(first, lesser(group_chunks, slice.chunks - first), sums, true);
      for (int r = 0; r < rows; ++r)
        for (int c = 0; c < 2; ++c) totals[r][c] = fma(sums[r][c], groups_[group].scale[c], totals[r][c]);
    }
  }

 private:
  const Panels& panels_;
  const Wide wide_;
  alignas(kLineBytes) uint16_t widened_[kSliceInputs * kPanelOutputs];
  GroupScales groups_[kSliceInputs / 32];
};

}  // namespace
}  // namespace tune
