// Elementary functions on vectors. A lane's result depends on that lane alone.
#pragma once

#include "vec.h"

namespace tune {
namespace {

constexpr float kLn2 = 0.69314718056f;

// Adding this rounds a float of size below 2^22 to an integer, which lands in the low mantissa bits.
constexpr float kRounder = 0x1.8p23f;

TUNE_INLINE Ints round_to_int(Vec x) { return Ints(Words(x + kRounder) - Words(splat(kRounder))); }

// Exactly 1 at 0 and exactly 0 below -87; stays finite for large x.
TUNE_INLINE Vec exp(Vec x) {
  const Vec bounded = lesser(splat(88.0f), x);
  const Vec shifted = fma(bounded, splat(1 / kLn2), splat(kRounder));
  const Vec n = shifted - kRounder;
  // ln 2 in two parts, the first so short that its product with n is exact
  const Vec r = fma(n, splat(-1.42860677e-6f), fma(n, splat(-0.693145751953125f), bounded));
  Vec series = splat(1.0f / 720);
  series = fma(series, r, splat(1.0f / 120));
  series = fma(series, r, splat(1.0f / 24));
  series = fma(series, r, splat(1.0f / 6));
  series = fma(series, r, splat(0.5f));
  series = fma(series, r, splat(1.0f));
  series = fma(series, r, splat(1.0f));
  const Vec power_of_two = Vec((Words(shifted) + 127u) << 23);
  return x < -87.0f ? Vec{} : series * power_of_two;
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

TUNE_INLINE Vec silu(Vec x) { return x / (1.0f + exp(-x)); }

}  // namespace
}  // namespace tune
