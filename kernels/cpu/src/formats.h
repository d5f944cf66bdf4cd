// How each float type is stored and multiplied. Weights, keys and values all use these formats.
//
// The unit of storage is a cell: one vector's worth of bytes, holding kDepth consecutive terms of the
// sum for each of kLanes outputs. `accumulate` adds one cell per column to a register tile. Every
// accumulator takes its terms in the same order whatever the tile's shape, which is what makes
// results independent of the batch.
#pragma once

#include "vec.h"

namespace tune {
namespace {

struct Float32 {
  using Element = float;
  using Operand = Float32;  // the format of the activations that it is multiplied with
  static constexpr int kDepth = 1;
  static constexpr int place(int lane, int) { return lane; }
  static TUNE_INLINE Vec read(const Element* from) { return load(from); }
  static TUNE_INLINE void write(Element* to, Vec x) { store(to, x); }
  static TUNE_INLINE Vec term(const Byte* cell, int) { return load(cell); }
};

struct Float16 {
  using Element = uint16_t;
  using Operand = Float32;
  static constexpr int kDepth = 2;
  static constexpr int place(int lane, int term) { return term * kLanes + lane; }
  static TUNE_INLINE Vec read(const Element* from) { return from_float16(load<Halves>(from)); }
  static TUNE_INLINE void write(Element* to, Vec x) { store(to, to_float16(x)); }
  static TUNE_INLINE Vec term(const Byte* cell, int i) { return from_float16(load<Halves>(cell + i * kVecBytes / 2)); }
};

struct BFloat16 {
  using Element = uint16_t;
#ifdef TUNE_BFLOAT16_DOT
  using Operand = BFloat16;
#else
  using Operand = Float32;
#endif
  static constexpr int kDepth = 2;
  static constexpr int place(int lane, int term) { return lane * 2 + term; }
  static TUNE_INLINE Vec read(const Element* from) {
    return first_bfloat16(__builtin_convertvector(load<Halves>(from), Words));
  }
  static TUNE_INLINE void write(Element* to, Vec x) { store(to, to_bfloat16(x)); }
  static TUNE_INLINE Vec term(const Byte* cell, int i) {
    return i == 0 ? first_bfloat16(load<Words>(cell)) : second_bfloat16(load<Words>(opaque(cell)));
  }
};

template <class Format>
using OperandOf = typename Format::Operand::Element;

// sums[r][c] += x[r * RowStride + i] * (term i of cell(c)), for each term i of a cell.
template <class Format, int RowStride, int Rows, int Columns, class Cell>
TUNE_INLINE void accumulate(Vec (&sums)[Rows][Columns], const float* x, const Cell& cell) {
  TUNE_UNROLL for (int i = 0; i < Format::kDepth; ++i) {
    if constexpr (Rows < Columns) {  // the fewer operands are the ones to hold in registers
      Vec factors[Rows];
      TUNE_UNROLL for (int r = 0; r < Rows; ++r) factors[r] = splat(x[r * RowStride + i]);
      TUNE_UNROLL for (int c = 0; c < Columns; ++c) {
        const Vec term = in_order(Format::term(cell(c), i));
        TUNE_UNROLL for (int r = 0; r < Rows; ++r) add_product(sums[r][c], term, factors[r]);
      }
      continue;
    }
    Vec terms[Columns];
    TUNE_UNROLL for (int c = 0; c < Columns; ++c) terms[c] = Format::term(cell(c), i);
    TUNE_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(x[r * RowStride + i]);
      TUNE_UNROLL for (int c = 0; c < Columns; ++c) add_product(sums[r][c], terms[c], factor);
    }
  }
}

#ifdef TUNE_BFLOAT16_DOT
template <class Format, int RowStride, int Rows, int Columns, class Cell>
TUNE_INLINE void accumulate(Vec (&sums)[Rows][Columns], const uint16_t* x, const Cell& cell) {
  Words pairs[Columns];
  TUNE_UNROLL for (int c = 0; c < Columns; ++c) pairs[c] = load<Words>(cell(c));
  TUNE_UNROLL for (int r = 0; r < Rows; ++r) {
    const Words factors = splat_word(load<uint32_t>(x + r * RowStride));
    TUNE_UNROLL for (int c = 0; c < Columns; ++c) sums[r][c] = dot_bfloat16(pairs[c], factors, sums[r][c]);
  }
}
#endif

template <class Body>
TUNE_INLINE void with_float_format(Dtype dtype, const Body& body) {
  if (dtype == Dtype::bfloat16) return body(BFloat16{});
  if (dtype == Dtype::float16) return body(Float16{});
  body(Float32{});
}

// Reads the first `count` elements and fills the other lanes with zero.
template <class Format>
TUNE_INLINE Vec read_first(const typename Format::Element* from, int count) {
  if (count >= kLanes) return Format::read(from);
  typename Format::Element lanes[kLanes] = {};
  for (int i = 0; i < count; ++i) lanes[i] = from[i];
  return Format::read(lanes);
}

// Writes the lanes of `terms` as terms [first, first + kLanes) of one output, whose lane is `lane` in
// cells that lie `stride` cells apart.
template <class Format>
TUNE_INLINE void write_terms(Byte* cells, int stride, int lane, int first, Vec terms) {
  using Element = typename Format::Element;
  Element elements[kLanes];
  Format::write(elements, terms);
  Byte* cell = cells + size_t(first / Format::kDepth) * stride * kVecBytes;
  for (int i = 0; i < kLanes; i += Format::kDepth, cell += stride * kVecBytes)
    for (int term = 0; term < Format::kDepth; ++term)
      store(cell + Format::place(lane, term) * sizeof(Element), elements[i + term]);
}

// The inverse of write_terms.
template <class Format>
TUNE_INLINE Vec read_terms(const Byte* cells, int stride, int lane, int first) {
  using Element = typename Format::Element;
  Element elements[kLanes];
  const Byte* cell = cells + size_t(first / Format::kDepth) * stride * kVecBytes;
  for (int i = 0; i < kLanes; i += Format::kDepth, cell += stride * kVecBytes)
    for (int term = 0; term < Format::kDepth; ++term)
      elements[i + term] = load<Element>(cell + Format::place(lane, term) * sizeof(Element));
  return Format::read(elements);
}

}  // namespace
}  // namespace tune
