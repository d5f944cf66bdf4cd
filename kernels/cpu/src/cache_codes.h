// The formats of a quantized KV cache: a byte for each number, and a float32 scale for each key and each value.
//
// They are formats as in formats.h, whose numbers are the codes alone. Attention applies the scales.
// Every byte reads as a finite number, so a weight of zero cancels whatever a block's earlier owner left.
#pragma once

#include <type_traits>

#include "formats.h"
#include "vecmath.h"

namespace tune {
namespace {

struct CacheCodes {
  using Element = int8_t;
  using Operand = Float32;
  static constexpr int kDepth = 4;
  static constexpr int place(int lane, int term) { return term * kLanes + lane; }
};

struct IntegerCacheCodes : CacheCodes {
  static constexpr float kLargest = 127;
  static constexpr float kFactor = 1;  // a code is this many times what `term` returns
  static TUNE_INLINE void write(Element* to, Vec x) { store(to, narrow(round_to_int(x))); }
  static TUNE_INLINE Vec term(const Byte* cell, int i) { return to_float(widen(load<Quarters>(cell + i * kLanes))); }
};

struct E4m3CacheCodes : CacheCodes {
  static constexpr float kLargest = 448;
  static constexpr float kFactor = kE4m3Factor;

  // Rounds to nearest even.
  static TUNE_INLINE void write(Element* to, Vec x) {
    const Words size = Words(magnitude(x));
    const Words normal = (size - (120u << 23) + 0x7ffffu + (size >> 20 & 1u)) >> 20;
    const Words subnormal = Words(Vec(size) + 0x1p14f) - Words(splat(0x1p14f));  // the addition rounds to 2^-9
    store(to, narrow(Ints((Vec(size) < 0x1p-6f ? subnormal : normal) | (Words(x) >> 24 & 0x80u))));
  }

  static TUNE_INLINE Vec term(const Byte* cell, int i) { return from_float16(e4m3_as_float16(load<Quarters>(cell + i * kLanes))); }
};

template <class Format> constexpr bool kHasScales = std::is_base_of_v<CacheCodes, Format>;

template <class Body>
TUNE_INLINE void with_cache_format(Dtype dtype, const Body& body) {
  if (dtype == Dtype::int8) return body(IntegerCacheCodes{});
  if (dtype == Dtype::fp8) return body(E4m3CacheCodes{});
  with_float_format(dtype, body);
}

// Divides a key or a value by its scale, as quantized/rounding.py does. Returns the scale for what `term` reads.
// No code stands for NaN or infinity, so those make the scale NaN.
template <class Format>
TUNE_INLINE float scale_down(float* head, int size) {
  Vec top = splat(1e-30f), zeros_if_finite{};
  for (int i = 0; i < size; i += kLanes) {
    top = greater(top, magnitude(load(head + i)));
    zeros_if_finite += load(head + i) * 0.0f;
  }
  const float scale = max_of(top) / Format::kLargest + sum_of(zeros_if_finite);
  for (int i = 0; i < size; i += kLanes) store(head + i, load(head + i) / scale);
  return scale * Format::kFactor;
}

// Writes a cell of codes as two cells of bfloat16, which holds every code exactly.
template <class Format>
TUNE_INLINE void widen_cell(const Byte* cell, Byte* first, Byte* second) {
  const auto pairs = [&](int i) { return Words(Format::term(cell, i)) >> 16 | Words(Format::term(cell, i + 1)); };
  store(first, pairs(0));
  store(second, pairs(2));
}

}  // namespace
}  // namespace tune
