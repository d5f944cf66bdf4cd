// How integer codes of 4 to 8 bits are packed, and how they become bytes again.
//
// A chunk has 32 codes for each output. Unpacked, that is 8 steps: words of four codes, as dot_int8 takes
// them. Packed, it is as many words as a code has bits. No code leaves its byte, so shifts and masks of
// whole words unpack all lanes at once.
#pragma once

#include "byte_shuffles.h"
#include "int8_dot.h"
#include "panels.h"

namespace tune {
namespace {

constexpr int kGroupedChunkInputs = 32;
constexpr int kGroupedSteps = kGroupedChunkInputs / 4;

// Some bits of a step's codes: in each byte of the packed `word`, from the bit `at` on.
struct BitField {
  int word, at, bits;
};

// For each step, the fields that hold its bits, lowest first. Most steps lie in the low bits of a word, and need only a mask.
template <int Bits> constexpr BitField kFields[kGroupedSteps][3] = {};
template <> constexpr BitField kFields<4>[kGroupedSteps][3] = {
    {{0, 0, 4}}, {{0, 4, 4}}, {{1, 0, 4}}, {{1, 4, 4}}, {{2, 0, 4}}, {{2, 4, 4}}, {{3, 0, 4}}, {{3, 4, 4}}};
template <> constexpr BitField kFields<5>[kGroupedSteps][3] = {
    {{0, 0, 5}}, {{1, 0, 5}}, {{2, 0, 5}}, {{3, 0, 5}}, {{4, 0, 5}},
    {{0, 5, 3}, {3, 5, 2}}, {{1, 5, 3}, {4, 5, 2}}, {{2, 5, 3}, {3, 7, 1}, {4, 7, 1}}};
template <> constexpr BitField kFields<6>[kGroupedSteps][3] = {
    {{0, 0, 6}}, {{1, 0, 6}}, {{2, 0, 6}}, {{0, 6, 2}, {1, 6, 2}, {2, 6, 2}},
    {{3, 0, 6}}, {{4, 0, 6}}, {{5, 0, 6}}, {{3, 6, 2}, {4, 6, 2}, {5, 6, 2}}};

constexpr uint32_t in_each_byte(int bits, int at) { return ((1u << bits) - 1) * 0x01010101u << at; }

// Returns one step of all lanes of a column, whose packed words lie a step apart from `cells` on.
template <int Bits>
TUNE_INLINE Words unpack_step(const Byte* cells, int step) {
  if constexpr (Bits == 8) return load<Words>(cells + step * kStepBytes);
  Words codes{};
  int done = 0;
  TUNE_UNROLL for (int i = 0; i < 3; ++i) {
    const BitField field = kFields<Bits>[step][i];
    if (field.bits) codes |= load<Words>(cells + field.word * kStepBytes) >> (field.at - done) & in_each_byte(field.bits, done);
    done += field.bits;
  }
  return codes;
}

// Packs `Steps` steps of one output, whose first packed word is at `to`.
template <int Bits, int Steps = kGroupedSteps>
TUNE_INLINE void pack_steps(const uint8_t* codes, Byte* to) {
  uint32_t words[Steps * Bits / 8] = {};
  TUNE_UNROLL for (int step = 0; step < Steps; ++step) {
    const uint32_t four = load<uint32_t>(codes + 4 * step);
    if constexpr (Bits == 8) words[step] = four;
    int done = 0;
    TUNE_UNROLL for (int i = 0; i < 3; ++i) {
      const BitField field = kFields<Bits>[step][i];
      words[field.word] |= (four & in_each_byte(field.bits, done)) << (field.at - done);
      done += field.bits;
    }
  }
  TUNE_UNROLL for (int i = 0; i < Steps * Bits / 8; ++i) store(to + i * kStepBytes, words[i]);
}

// A kind of code says how its steps become operands of a product. An operand is a code's level plus kShift, so
// that it suits the instruction. kMost is the largest, or 255 for operands as dot_int8 takes them. kSpan is how
// many inputs are summed as integers before a scale is applied.

// Codes that are their own levels. pack_grouped has already shifted those of 8 bits.
template <int Bits, int Span>
struct IntegerCodes {
  static constexpr int kBits = Bits, kSpan = Span, kMost = (1 << Bits) - 1, kShift = Bits == 8 ? kInt8Offset - 128 : 0;

  explicit IntegerCodes(const Quantization&) {}
  TUNE_INLINE Words step(const Byte* cells, int step) const { return unpack_step<Bits>(cells, step); }
};

// 4-bit codes that choose their levels from a table. Small levels, as FP4's are, allow a faster product.
constexpr int kSmallLevel = 15;
template <bool IsSmall, int Span>
struct TableCodes {
  static constexpr int kBits = 4, kSpan = Span, kMost = IsSmall ? 31 : 255, kShift = IsSmall ? kSmallLevel : kInt8Offset;

  explicit TableCodes(const Quantization& format) {
    uint8_t operands[kVecBytes];
    for (int i = 0; i < kVecBytes; ++i) operands[i] = uint8_t(format.table[i % 16] + kShift);
    table = load<Words>(operands);
  }
  TUNE_INLINE Words step(const Byte* cells, int step) const { return look_up(table, unpack_step<4>(cells, step)); }

  Words table;
};

// Codes of any kind, after they were unpacked to their operands.
template <int Most, int Span>
struct UnpackedCodes {
  static constexpr int kBits = 8, kSpan = Span, kMost = Most;

  TUNE_INLINE Words step(const Byte* cells, int step) const { return unpack_step<8>(cells, step); }
};

// Calls body(codes) with the kind of a format's codes.
template <class Body>
TUNE_INLINE void with_codes(const Quantization& format, const Body& body) {
  const auto with_span = [&]<int Span>(Constant<Span>) {
    if (format.has_table) {
      bool is_small = true;
      for (int level : format.table) is_small &= -kSmallLevel <= level && level <= kSmallLevel;
      return is_small ? body(TableCodes<true, Span>(format)) : body(TableCodes<false, Span>(format));
    }
    if (format.bits == 4) return body(IntegerCodes<4, Span>(format));
    if (format.bits == 5) return body(IntegerCodes<5, Span>(format));
    if (format.bits == 6) return body(IntegerCodes<6, Span>(format));
    body(IntegerCodes<8, Span>(format));
  };
  format.group_size == 16 ? with_span(Constant<16>{}) : with_span(Constant<32>{});
}

}  // namespace
}  // namespace tune
