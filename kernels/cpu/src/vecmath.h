// Elementary functions on vectors. A lane's result depends on that lane alone.
#pragma once

#include "vec.h"

namespace tune {
namespace {

constexpr float kLn2 = 0.69314718056f, kLog2E = 1.44269504089f;

// Adding this rounds a float of size below 2^22 to an integer, which lands in the low mantissa bits.
constexpr float kRounder = 0x1.8p23f;

TUNE_INLINE Ints round_to_int(Vec x) { return Ints(Words(x + kRounder) - Words(splat(kRounder))); }

// For x up to 126. Exactly 1 at 0, and exactly 0 below -64, which keeps slow subnormal numbers out of
// later products. The polynomials are minimax fits on [-1/2, 1/2], with a relative error of 1e-7, or
// else 1e-4: a twentieth of what rounding to bfloat16 adds.
template <bool Precise = true>
TUNE_INLINE Vec exp2(Vec x) {
  const Vec shifted = x + kRounder, r = x - (shifted - kRounder);
  Vec series;
  if constexpr (Precise) {
    series = fma(splat(0.00132647269f), r, splat(0.00967151266f));
    series = fma(series, r, splat(0.0555073374f));
    series = fma(series, r, splat(0.240222421f));
    series = fma(series, r, splat(0.693146978f));
  } else {
    series = fma(splat(0.0550089304f), r, splat(0.242210960f));
    series = fma(series, r, splat(0.693282928f));
  }
  series = fma(series, r, splat(1.0f));
  return x >= -64.0f ? Vec(Words(series) + (Words(shifted) << 23)) : Vec{};
}

// For positive, normal x. With x = m * 2^n and m near 1, ln m = 2 artanh((m - 1) / (m + 1)).
TUNE_INLINE Vec log(Vec x) {
  const Ints n = (Ints(x) - Ints(splat(0.70710678f))) >> 23;
  const Vec m = Vec(Words(x) - (Words(n) << 23));
  const Vec s = (m - 1.0f) / (m + 1.0f), square = s * s;
  Vec series = splat(2.0f / 9);
  series = fma(series, square, splat(2.0f / 7));
  series = fma(series, square, splat(2.0f / 5));
  series = fma(series, square, splat(2.0f / 3));
  series = fma(series, square, splat(2.0f));
  return fma(to_float(n), splat(kLn2), series * s);
}

TUNE_INLINE Vec silu(Vec x) { return x / (1.0f + exp2(lesser(x * -kLog2E, splat(64.0f)))); }

}  // namespace
}  // namespace tune
