// The vector type of the level being compiled, and the few operations that differ between levels.
// Everything has internal linkage, since each level compiles its own copy.
#pragma once

#include <cstring>
#include <utility>

#include "ops.h"

#if defined(__AVX2__) && !defined(TUNE_EMULATE_WIDE)
#include <immintrin.h>
#if defined(__AVX512BW__)
#define TUNE_AVX512
#else
#define TUNE_AVX2
#endif
#elif defined(__aarch64__) && !defined(TUNE_EMULATE_WIDE)
#include <arm_neon.h>
#define TUNE_NEON
#endif

#define TUNE_INLINE inline __attribute__((always_inline))

// A tile's accumulators stay in registers only if the loops over them are unrolled. Where speed does not matter, that
// would only lengthen the build.
#if defined(TUNE_EMULATE_WIDE) || defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define TUNE_UNROLL
#else
#define TUNE_UNROLL _Pragma("GCC unroll 16")
#endif

namespace tune {
namespace {

// A register tile is up to kTileRows rows by two vectors.
#if defined(TUNE_AVX512) || defined(TUNE_EMULATE_WIDE)
constexpr int kLanes = 16, kTileRows = 12, kInt8TileRows = 7;
#elif defined(TUNE_AVX2)
constexpr int kLanes = 8, kTileRows = 6, kInt8TileRows = 5;
#elif defined(TUNE_NEON)
constexpr int kLanes = 4, kTileRows = 8, kInt8TileRows = 6;
#else
constexpr int kLanes = 4, kTileRows = 4, kInt8TileRows = 4;
#endif
#if defined(__x86_64__) && !defined(TUNE_AVX512)
constexpr bool kFewRegisters = true;
#else
constexpr bool kFewRegisters = false;
#endif
constexpr int kVecBytes = 4 * kLanes;
constexpr int kLineBytes = 64;
constexpr float kInfinity = __builtin_inff();

typedef float Vec __attribute__((vector_size(kVecBytes)));
typedef int32_t Ints __attribute__((vector_size(kVecBytes)));
typedef uint32_t Words __attribute__((vector_size(kVecBytes)));
typedef uint16_t Halves __attribute__((vector_size(kVecBytes / 2)));
typedef uint8_t Bytes __attribute__((vector_size(kVecBytes)));
typedef int8_t Quarters __attribute__((vector_size(kVecBytes / 4)));

template <class T> TUNE_INLINE constexpr T lesser(T a, T b) { return a < b ? a : b; }
template <class T> TUNE_INLINE T greater(T a, T b) { return a > b ? a : b; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

template <class T = Vec>
TUNE_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
TUNE_INLINE void store(void* to, T value) { std::memcpy(to, &value, sizeof value); }

TUNE_INLINE Vec splat(float x) { return x - Vec{}; }
TUNE_INLINE Words splat_word(uint32_t x) { return x + Words{}; }
TUNE_INLINE Vec to_float(Ints x) { return __builtin_convertvector(x, Vec); }
TUNE_INLINE Vec magnitude(Vec x) { return Vec(Words(x) & 0x7fffffffu); }

// Reads the first `count` lanes (any count, even a negative one) and fills the others.
TUNE_INLINE Vec load_first(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}

TUNE_INLINE void store_first(float* to, Vec value, int count) {
  if (count >= kLanes) return store(to, value);
  for (int i = 0; i < count; ++i) to[i] = value[i];
}

TUNE_INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// Exchanges each lane with the one whose number differs in the bit `Distance`.
template <int Distance, int... Lane>
TUNE_INLINE Vec exchange(Vec x, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(x, Ints{(Lane ^ Distance)...});
#endif
}

// Combines the lanes pairwise, in one fixed order, and leaves the result in all of them.
template <int Distance = kLanes / 2, class Combine>
TUNE_INLINE Vec reduce(Vec x, const Combine& combine) {
  x = combine(x, exchange<Distance>(x, std::make_integer_sequence<int, kLanes>{}));
  if constexpr (Distance > 1) return reduce<Distance / 2>(x, combine);
  else return x;
}

TUNE_INLINE float sum_of(Vec x) { return reduce(x, [](Vec a, Vec b) { return a + b; })[0]; }
TUNE_INLINE int32_t sum_of(Ints x) { return Ints(reduce(Vec(x), [](Vec a, Vec b) { return Vec(Words(a) + Words(b)); }))[0]; }
TUNE_INLINE float max_of(Vec x) { return reduce(x, [](Vec a, Vec b) { return a > b ? a : b; })[0]; }

TUNE_INLINE bool any_above(Vec x, Vec bound) {
#if defined(TUNE_AVX512)
  return _mm512_cmp_ps_mask(x, bound, _CMP_GT_OQ);
#elif defined(TUNE_AVX2)
  return _mm256_movemask_ps(Vec(x > bound));
#else
  return max_of(x > bound ? splat(1) : Vec{}) > 0;
#endif
}

// a * b + c
TUNE_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(TUNE_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(TUNE_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(TUNE_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// sum += a * b, in the register that holds the sum. Left to choose, GCC shuffles a full tile's registers.
TUNE_INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(TUNE_AVX512) || defined(TUNE_AVX2)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#endif
}

TUNE_INLINE Vec from_float16(Halves x) {
#if defined(TUNE_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(x));
#elif defined(TUNE_AVX2)
  return _mm256_cvtph_ps(__m128i(x));
#elif defined(TUNE_NEON)
  return vcvt_f32_f16(float16x4_t(x));
#else
  const Words bits = __builtin_convertvector(x, Words);
  const Words size = (bits & 0x7fffu) << 13;
  const Words not_finite = Words(Ints(size) >= 0x0f800000) & 0x7f800000u;
  return Vec(Words(Vec(size) * 0x1p112f) | not_finite | (bits & 0x8000u) << 16);
#endif
}

TUNE_INLINE Halves to_float16(Vec x) {
#if defined(TUNE_AVX512)
  return Halves(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(TUNE_AVX2)
  return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(TUNE_NEON)
  return Halves(vcvt_f16_f32(x));
#else
  const Words size = Words(magnitude(x));
  const Words normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1u)) >> 13;
  const Words subnormal = Words(Vec(size) + 0.5f) - 0x3f000000u;  // the addition rounds to 2^-24
  Words bits = Vec(size) < 0x1p-14f ? subnormal : normal;
  bits = Vec(size) < 65520.0f ? bits : splat_word(0x7c00);
  bits = x == x ? bits : splat_word(0x7e00);
  return __builtin_convertvector(bits | (Words(x) >> 16 & 0x8000u), Halves);
#endif
}

// Keeps the low byte of each lane.
TUNE_INLINE Quarters narrow(Ints x) {
#if defined(TUNE_AVX512)
  return Quarters(_mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x)));
#elif defined(TUNE_AVX2)
  const __m256i gathered = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  const __m128i joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1));
  return load<Quarters>(&joined);
#else
  return __builtin_convertvector(__builtin_convertvector(x, Halves), Quarters);
#endif
}

TUNE_INLINE Ints widen(Quarters x) {
#if defined(TUNE_AVX512)
  return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, __m128i(x)));
#elif defined(TUNE_AVX2)
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(&x))));
#elif defined(TUNE_NEON)
  return vmovl_s16(vget_low_s16(vmovl_s8(int8x8_t(vdup_n_s32(load<int32_t>(&x))))));
#else
  return __builtin_convertvector(x, Ints);
#endif
}

// Returns FP8 (e4m3) numbers over kE4m3Factor, exactly: the sign stays on top, and the other bits follow a zero.
constexpr float kE4m3Factor = 256;
TUNE_INLINE Halves e4m3_as_float16(Quarters x) {
#if defined(TUNE_AVX512)
  const Halves extended = Halves(_mm256_cvtepi8_epi16(__m128i(x)));
#elif defined(TUNE_AVX2)
  const Halves extended = Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(&x))));
#elif defined(TUNE_NEON)
  const Halves extended = Halves(vget_low_s16(vmovl_s8(int8x8_t(vdup_n_s32(load<int32_t>(&x))))));
#else
  const Halves extended = __builtin_convertvector(x, Halves);
#endif
  return extended << 7 & 0xbf80;
}

// Rounds to nearest even.
TUNE_INLINE Halves to_bfloat16(Vec x) {
#if defined(TUNE_AVX512) && defined(__AVX512BF16__)
  return Halves(_mm512_cvtneps_pbh(x));
#else
  return __builtin_convertvector((Words(x) + 0x7fffu + (Words(x) >> 16 & 1u)) >> 16, Halves);
#endif
}

// Each word holds two bfloat16 numbers, the first in its low half.
TUNE_INLINE Vec first_bfloat16(Words pairs) { return Vec(pairs << 16); }
TUNE_INLINE Vec second_bfloat16(Words pairs) { return Vec(pairs & 0xffff0000u); }

#if defined(TUNE_AVX512) && defined(__AVX512BF16__)
#define TUNE_BFLOAT16_DOT
TUNE_INLINE Vec dot_bfloat16(Words a, Words b, Vec sum) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }
#elif defined(TUNE_EMULATE_WIDE)
#define TUNE_BFLOAT16_DOT
TUNE_INLINE Vec dot_bfloat16(Words a, Words b, Vec sum) {
  return fma(first_bfloat16(a), first_bfloat16(b), fma(second_bfloat16(a), second_bfloat16(b), sum));
}
#endif

// Hides where a pointer points, so that the compiler loads through it again instead of keeping the
// earlier load in a register that an accumulator needs.
template <class T>
TUNE_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Returns a vector as it is, but keeps the compiler from moving its computation past that of the next such vector.
template <class T>
TUNE_INLINE T in_order(T x) {
#if defined(TUNE_AVX512) || defined(TUNE_AVX2)
  asm volatile("" : "+v"(x));
#endif
  return x;
}

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<n>) for a run-time n from 1 to Max.
template <int Max, class Body>
TUNE_INLINE void with_constant(int n, const Body& body) {
  if (n == Max) return body(Constant<Max>{});
  if constexpr (Max > 1) with_constant<Max - 1>(n, body);
}

}  // namespace
}  // namespace tune
