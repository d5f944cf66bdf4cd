// The byte shuffles that unpack codes and compact weights.
#pragma once

#include "vec.h"

namespace tune {
namespace {

// Replaces each byte of `codes`, from 0 to 15, by that byte of a table. The table's 16 bytes repeat along the vector.
TUNE_INLINE Words look_up(Words table, Words codes) {
#if defined(TUNE_AVX512)
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
#elif defined(TUNE_AVX2)
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
#elif defined(TUNE_NEON)
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
#else
  uint8_t levels[kVecBytes], bytes[kVecBytes];
  store(levels, table);
  store(bytes, codes);
  _Pragma("GCC unroll 1") for (uint8_t& byte : bytes) byte = levels[byte];
  return load<Words>(bytes);
#endif
}

// Returns a table for look_up.
TUNE_INLINE Words repeat_16_bytes(const void* from) {
#if defined(TUNE_AVX512)
  return Words(_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(from)));
#elif defined(TUNE_AVX2)
  return Words(_mm256_broadcastsi128_si256(load<__m128i>(from)));
#else
  uint8_t bytes[kVecBytes];
  for (int i = 0; i < kVecBytes; i += 16) std::memcpy(bytes + i, from, 16);
  return load<Words>(bytes);
#endif
}

// Byte i of the result is byte source(i) of a and b, laid end to end.
template <int (*source)(int), int... I>
TUNE_INLINE Words shuffle_bytes(Words a, Words b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return Words(__builtin_shufflevector(Bytes(a), Bytes(b), source(I)...));
#else
  return Words(__builtin_shuffle(Bytes(a), Bytes(b), Bytes{uint8_t(source(I))...}));
#endif
}

// Within each 16 bytes, zip_bytes alternates the bytes of a and b from their first or second half, which is one
// instruction. unzip_bytes takes its two results, and returns a or b.
template <int Half> constexpr int zipped(int i) { return i % 2 * kVecBytes + i / 16 * 16 + 8 * Half + i % 16 / 2; }
template <int Which> constexpr int unzipped(int i) { return i % 16 / 8 * kVecBytes + i / 16 * 16 + i % 8 * 2 + Which; }

template <int Half>
TUNE_INLINE Words zip_bytes(Words a, Words b) { return shuffle_bytes<zipped<Half>>(a, b, std::make_integer_sequence<int, kVecBytes>{}); }

template <int Which>
TUNE_INLINE Words unzip_bytes(Words first, Words second) {
  return shuffle_bytes<unzipped<Which>>(first, second, std::make_integer_sequence<int, kVecBytes>{});
}

}  // namespace
}  // namespace tune
