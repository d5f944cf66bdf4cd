// Dot products of bytes, in the best instructions of the level being compiled.
#pragma once

#include "vec.h"

namespace tune {
namespace {

// Adds to each lane the dot product of its four weights and four activations, exactly. Only a weight
// may be -128. It is stored plus kInt8Offset, because VNNI wants one unsigned operand.
#if (defined(TUNE_AVX512) && defined(__AVX512VNNI__)) || defined(TUNE_EMULATE_WIDE)
constexpr int kInt8Offset = 128;
#else
constexpr int kInt8Offset = 0;
#endif

TUNE_INLINE Ints dot_int8(Words weights, Words x, Ints sum) {
#if defined(TUNE_AVX512) && defined(__AVX512VNNI__)
  // GCC copies the accumulator around the intrinsic, which spills a full tile.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
  return sum;
#elif defined(TUNE_AVX512)
  const __m512i w = __m512i(weights), a = __m512i(x);
  const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(w), _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(w), __m512i{}, a));
  return sum + Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#elif defined(TUNE_AVX2)
  const __m256i w = __m256i(weights);
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(__m256i(x), w));
  return sum + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#elif defined(TUNE_NEON) && defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sum, int8x16_t(weights), int8x16_t(x));
#elif defined(TUNE_NEON)
  const int8x16_t w = int8x16_t(weights), a = int8x16_t(x);
  return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(a)), vmull_high_s8(w, a)));
#else
  // Products of two bytes fit 16 bits, the widest multiply that every vector unit has.
  typedef int16_t Shorts __attribute__((vector_size(kVecBytes)));
  const auto odd = [](Words bytes) { return Shorts(bytes) >> 8; };
  const auto weight = [&](Words bytes) { return kInt8Offset ? odd(bytes) & 0xff : odd(bytes); };
  const Words high = Words(weight(weights) * odd(x)), low = Words(weight(weights << 8) * odd(x << 8));
  return sum + (Ints(high) >> 16) + (Ints(high << 16) >> 16) + (Ints(low) >> 16) + (Ints(low << 16) >> 16);
#endif
}

// Without VNNI, x86 multiplies bytes into 16-bit sums of pairs. Small unsigned codes let several of those be added
// before they are widened, which halves the work of dot_int8.
#if defined(TUNE_AVX2) || (defined(TUNE_AVX512) && !defined(__AVX512VNNI__))
constexpr bool kHasPairProducts = true;

// In assembly, since GCC would reorder a tile's additions and spill their terms.
TUNE_INLINE void add_pair_products(Ints& pairs, Words codes, Words x, bool is_first) {
  Ints products;
  if (is_first) asm volatile("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(codes), "v"(x));
  else asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(pairs), "=&v"(products) : "v"(codes), "v"(x));
}

TUNE_INLINE Ints add_up_pairs(Ints pairs) {
#if defined(TUNE_AVX512)
  return Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
#else
  return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
#endif
}
#else
constexpr bool kHasPairProducts = false;
TUNE_INLINE void add_pair_products(Ints&, Words, Words, bool) {}
TUNE_INLINE Ints add_up_pairs(Ints pairs) { return pairs; }
#endif

// Like dot_int8, but where products come in pairs it saves the work of moving signs. There the weights are unsigned,
// and two neighbouring activations must add up to at most 128 in size, so that their pair cannot overflow.
TUNE_INLINE Ints dot_bounded_int8(Words weights, Words x, Ints sum) {
  if constexpr (!kHasPairProducts) return dot_int8(weights, x, sum);
  Ints pairs;
  add_pair_products(pairs, weights, x, true);
  return in_order(sum + add_up_pairs(pairs));
}

}  // namespace
}  // namespace tune
