// A block's header: the scales and offsets of its groups, in the types that the checkpoint has.
//
// It is a sequence of entries, each with a value for every output of the panel. Those that the format has are:
//
//   the block's scale, the block's offset, each group's scale, each group's offset or zero point
//
// The 8 scales and 8 offsets of 6 bits are packed together, as codes are.
#pragma once

#include "codes.h"
#include "formats.h"

namespace tune {
namespace {

constexpr int kPanelOutputs = 2 * kLanes;
constexpr int kMaxBlockGroups = kBlockInputs / 16;

// What turns a group's operands into weights, for each column: weight = scale * operand + offset.
struct GroupScales {
  Vec scale[2], offset[2];
};

class Header {
 public:
  explicit Header(const Quantization& format)
      : format_(format),
        groups_(format.group_size ? kBlockInputs / format.group_size : 0),
        has_blocks_(format.scale_type == ScaleType::int8 || format.scale_type == ScaleType::uint6),
        scale_bytes_(bytes_of(format.scale_type)),
        offset_bytes_(format.offsets == Offsets::offset ? scale_bytes_ : format.offsets == Offsets::zero_point),
        scales_at_(has_blocks_ ? 2 * kPanelOutputs * (1 + (format.offsets == Offsets::offset)) : 0),
        offsets_at_(scales_at_ + groups_ * kPanelOutputs * scale_bytes_) {}

  int bytes() const {
    if (format_.scale_type == ScaleType::uint6) return scales_at_ + 3 * kStepBytes;
    return round_up(offsets_at_ + groups_ * kPanelOutputs * offset_bytes_, kVecBytes);
  }

  // Writes one row's scales for one block. `output` is the row's place in its panel.
  void write(Byte* header, int output, const PackQuantized& op, int row, int block) const {
    if (!groups_) return;
    const int row_groups = ceil_div(op.matrix.inputs, format_.group_size);
    const int count = lesser(groups_, row_groups - block * groups_);
    const size_t first = size_t(row) * row_groups + block * groups_;
    const size_t block_index = size_t(row) * ceil_div(op.matrix.inputs, kBlockInputs) + block;
    if (op.block_scales) store(header + 2 * output, op.block_scales[block_index]);
    if (op.block_offsets) store(header + 2 * (kPanelOutputs + output), op.block_offsets[block_index]);
    if (format_.scale_type == ScaleType::uint6) {
      uint8_t both[16] = {};
      for (int g = 0; g < count; ++g) both[g] = op.scales[first + g], both[8 + g] = op.offsets[first + g];
      return pack_steps<6, 4>(both, header + scales_at_ + 4 * output);
    }
    const auto copy = [&](int at, const Byte* values, int size) {
      for (int g = 0; g < count; ++g)
        for (int i = 0; i < size; ++i) header[at + (g * kPanelOutputs + output) * size + i] = values[(first + g) * size + i];
    };
    copy(scales_at_, op.scales, scale_bytes_);
    copy(offsets_at_, op.offsets, offset_bytes_);
  }

  // Reads all groups of a block. `shift` is how much larger an operand is than its code's level.
  void read(const Byte* header, int shift, GroupScales* to) const {
    switch (format_.scale_type) {
      case ScaleType::float32: return read<ScaleType::float32>(header, shift, to);
      case ScaleType::float16: return read<ScaleType::float16>(header, shift, to);
      case ScaleType::bfloat16: return read<ScaleType::bfloat16>(header, shift, to);
      case ScaleType::e8m0: return read<ScaleType::e8m0>(header, shift, to);
      case ScaleType::e4m3: return read<ScaleType::e4m3>(header, shift, to);
      case ScaleType::int8: return read<ScaleType::int8>(header, shift, to);
      case ScaleType::uint6: return read_six_bits(header, to);
    }
  }

 private:
  static constexpr int bytes_of(ScaleType type) {
    return type == ScaleType::float32 ? 4 : type == ScaleType::float16 || type == ScaleType::bfloat16 ? 2 : 1;
  }

  // Reads one column of the entry with this index.
  template <ScaleType Type>
  static TUNE_INLINE Vec value(const Byte* entries, int index, int column) {
    const Byte* from = entries + (2 * index + column) * kLanes * bytes_of(Type);
    if constexpr (Type == ScaleType::float32) return load(from);
    if constexpr (Type == ScaleType::float16) return from_float16(load<Halves>(from));
    if constexpr (Type == ScaleType::bfloat16) return first_bfloat16(__builtin_convertvector(load<Halves>(from), Words));
    if constexpr (Type == ScaleType::e4m3) return from_float16(e4m3_as_float16(load<Quarters>(from))) * kE4m3Factor;
    if constexpr (Type == ScaleType::e8m0) return Vec(greater(Words(widen(load<Quarters>(from)) & 0xff) << 23, splat_word(1 << 22)));
    return to_float(widen(load<Quarters>(from)));
  }

  template <ScaleType Type>
  void read(const Byte* header, int shift, GroupScales* to) const {
    const Vec zero = splat(float(-shift - format_.zero_point));
    const Byte *scales = header + scales_at_, *offsets = header + offsets_at_;
    const Offsets kind = format_.offsets;
    for (int g = 0, groups = groups_; g < groups; ++g)
      TUNE_UNROLL for (int c = 0; c < 2; ++c) {
        const auto in_block = [&](Vec own, int entry) {
          return Type == ScaleType::int8 ? own * value<ScaleType::float16>(header, entry, c) : own;
        };
        const Vec scale = in_block(value<Type>(scales, g, c), 0);
        to[g].scale[c] = scale;
        if (kind == Offsets::none) to[g].offset[c] = scale * zero;
        else if (kind == Offsets::offset) to[g].offset[c] = fma(scale, zero, in_block(value<Type>(offsets, g, c), 1));
        else to[g].offset[c] = scale * (zero - to_float(widen(load<Quarters>(offsets + (2 * g + c) * kLanes)) & 0xff));
      }
  }

  // Such a format has no zero point, and its codes need no shift.
  void read_six_bits(const Byte* header, GroupScales* to) const {
    const Byte* packed = header + scales_at_;
    TUNE_UNROLL for (int c = 0; c < 2; ++c)
      TUNE_UNROLL for (int step = 0; step < 4; ++step) {
        const bool is_offset = step >= 2;
        const Vec of_block = value<ScaleType::float16>(header, is_offset, c);
        const Words four = unpack_step<6>(packed + c * kVecBytes, step);
        TUNE_UNROLL for (int i = 0; i < 4; ++i) {
          GroupScales& group = to[step % 2 * 4 + i];
          (is_offset ? group.offset : group.scale)[c] = to_float(Ints(four >> 8 * i & 0xffu)) * of_block;
        }
      }
  }

  const Quantization& format_;
  int groups_;  // in a block
  bool has_blocks_;
  int scale_bytes_, offset_bytes_;  // of one value
  int scales_at_, offsets_at_;
};

}  // namespace
}  // namespace tune
