// Writing weights into the packed layout at load, and reading rows back for the embedding.
//
// A matrix's memory starts as zeros, which the lanes past the last output keep.
#pragma once

#include "compact.h"
#include "fp8.h"
#include "grouped.h"
#include "int8.h"

namespace tune {
namespace {

Panels panels_of(const Matrix& matrix) {
  if (matrix.dtype == Dtype::grouped) return grouped_panels(matrix);
  if (matrix.dtype == Dtype::compact) return compact_panels(matrix);
  if (matrix.dtype == Dtype::fp8) return fp8_panels(matrix);
  if (matrix.dtype == Dtype::int8) return plain_panels<Int8>(matrix);
  if (matrix.dtype == Dtype::bfloat16) return plain_panels<BFloat16>(matrix);
  return matrix.dtype == Dtype::float16 ? plain_panels<Float16>(matrix) : plain_panels<Float32>(matrix);
}

size_t matrix_bytes(const Matrix& matrix) {
  const Panels panels = panels_of(matrix);
  return panels.count * panels.bytes;
}

// Calls pack_row(row, its place) for each source row, and fills in the trailers. pack_row returns the row's scale.
template <class PackRow>
void pack_rows(const Panels& panels, int first_row, int rows, const float* bias, Pool& pool, const PackRow& pack_row) {
  constexpr int kRowsPerTask = 2 * kLanes;
  pool.run(ceil_div(rows, kRowsPerTask), [&](int task) {
    for (int row = task * kRowsPerTask; row < lesser(rows, (task + 1) * kRowsPerTask); ++row) {
      const Panels::Place place = panels.locate(first_row + row);
      panels.trailer(place.panel).scale[place.column][place.lane] = pack_row(row, place);
      panels.trailer(place.panel).bias[place.column][place.lane] = bias ? bias[row] : 0;
    }
  });
}

void pack(const Pack& op, int rows, Pool& pool) {
  const Panels panels = panels_of(op.matrix);
  const int inputs = op.matrix.inputs;
  with_float_format(op.matrix.dtype, [&]<class Format>(Format) {
    with_float_format(op.source_dtype, [&]<class Source>(Source) {
      pack_rows(panels, op.first_row, rows, op.bias, pool, [&](int row, Panels::Place place) {
        const auto* source = reinterpret_cast<const typename Source::Element*>(op.source + row * op.source_stride_bytes);
        for (int i = 0; i < inputs; i += kLanes)
          write_terms<Format>(panels.at(place.panel) + place.column * kVecBytes, 2, place.lane, i,
                              read_first<Source>(source + i, inputs - i));
        return 1.0f;
      });
    });
  });
}

void compact(const Compact& op, int, Pool& pool) {
  const Panels from = panels_of(op.source), to = panels_of(op.matrix);
  const int first_panel = op.first_output / to.width, blocks = ceil_div(op.matrix.inputs, kBlockInputs);
  const int64_t first_patch = to.count * to.bytes;
  pool.run(from.count, [&](int panel) {
    for (int block = 0; block < blocks; ++block) {
      const int input = block * kBlockInputs, chunk = input / from.chunk_inputs;
      Byte* written = to.header(first_panel + panel, input);
      HighBytes patches[kBlockQuads];
      const int quads = lesser(kBlockQuads, (from.chunks - chunk) * kChunkQuads);
      const int64_t bytes = compact_block(from.at(panel, chunk), quads, written, patches) * sizeof(HighBytes);
      const int64_t start = __atomic_fetch_add(op.used_bytes, bytes, __ATOMIC_RELAXED);
      reinterpret_cast<CompactHeader*>(written)->first_patch = uint32_t((start - first_patch) / sizeof(HighBytes));
      if (start + bytes <= op.room_bytes) std::memcpy(op.matrix.data + start, patches, bytes);
    }
    to.trailer(first_panel + panel) = from.trailer(panel);
  });
}

// Where an FP8 code lies in its chunk.
TUNE_INLINE int fp8_place(int input, Panels::Place place) {
  const int step = input % kChunkInputs<WideFp8> / 2;
  return (2 * step + place.column) * 2 * kLanes + WideFp8::place(place.lane, input % 2);
}

// Packs 32 codes. Those of 8 bits get the offset that their product expects.
void pack_chunk(int bits, int offset, uint8_t* codes, Byte* to) {
  if (bits == 4) return pack_steps<4>(codes, to);
  if (bits == 5) return pack_steps<5>(codes, to);
  if (bits == 6) return pack_steps<6>(codes, to);
  for (int i = 0; i < kGroupedChunkInputs; ++i) codes[i] ^= 128 - offset;
  pack_steps<8>(codes, to);
}

// Activations are padded with zeros, so the codes that pad a chunk do not matter.
void pack_quantized(const PackQuantized& op, int rows, Pool& pool) {
  const Panels panels = panels_of(op.matrix);
  const Header header(op.matrix.quantization);
  const int inputs = op.matrix.inputs;
  const bool is_fp8 = op.matrix.dtype == Dtype::fp8;
  const int offset = op.matrix.dtype == Dtype::int8 ? Int8::kOffset : kInt8Offset;
  pack_rows(panels, op.first_row, rows, op.bias, pool, [&](int row, Panels::Place place) {
    const uint8_t* codes = op.codes + size_t(row) * inputs;
    const int output = place.column * kLanes + place.lane;
    for (int first = 0; first < inputs; first += kBlockInputs) {
      header.write(panels.header(place.panel, first), output, op, row, first / kBlockInputs);
      Byte* to = panels.codes(place.panel, first);
      const int count = lesser(kBlockInputs, inputs - first);
      for (int i = 0; is_fp8 && i < count; ++i)
        to[i / kChunkInputs<WideFp8> * panels.chunk_bytes + fp8_place(i, place)] = codes[first + i];
      for (int i = 0; !is_fp8 && i < count; i += kGroupedChunkInputs, to += op.matrix.quantization.bits * kStepBytes) {
        uint8_t chunk[kGroupedChunkInputs] = {};
        if (count - i >= kGroupedChunkInputs) std::memcpy(chunk, codes + first + i, kGroupedChunkInputs);
        else std::memcpy(chunk, codes + first + i, count - i);
        pack_chunk(op.matrix.quantization.bits, offset, chunk, to + 4 * output);
      }
    }
    return (op.row_scales ? op.row_scales[row] : 1) * (is_fp8 ? kE4m3Factor : 1);
  });
}

// Reads one block of a row that has codes in groups, or in FP8. The row's scale is not yet applied.
void read_quantized_block(const Panels& panels, Panels::Place place, int first, int count, float* to) {
  const Quantization& format = panels.matrix.quantization;
  const Byte* w = panels.codes(place.panel, first);
  int shift = 0;
  if (panels.matrix.dtype == Dtype::fp8) {
    for (int i = 0; i < count; ++i) {
      const Quarters code{int8_t(w[i / kChunkInputs<WideFp8> * panels.chunk_bytes + fp8_place(i, place)])};
      to[i] = from_float16(e4m3_as_float16(code))[0];
    }
  } else {
    with_codes(format, [&]<class Codes>(const Codes& codes) {
      shift = Codes::kShift;
      for (int i = 0; i < count; i += 4) {
        const Byte* cells = w + i / kGroupedChunkInputs * panels.chunk_bytes + place.column * kVecBytes;
        const uint32_t four = codes.step(cells, i % kGroupedChunkInputs / 4)[place.lane];
        for (int j = 0; j < 4; ++j) to[i + j] = kInt8Offset ? int(uint8_t(four >> 8 * j)) : int(int8_t(four >> 8 * j));
      }
    });
  }
  if (!format.group_size) return;
  GroupScales groups[kMaxBlockGroups];
  Header(format).read(panels.header(place.panel, first), shift, groups);
  for (int i = 0; i < count; ++i) {
    const GroupScales& group = groups[i / format.group_size];
    to[i] = float(double(to[i]) * group.scale[place.column][place.lane] + group.offset[place.column][place.lane]);
  }
}

void read_block(const Panels& panels, Panels::Place place, int first, int count, float* to) {
  const Dtype dtype = panels.matrix.dtype;
  if (dtype == Dtype::grouped || dtype == Dtype::fp8) return read_quantized_block(panels, place, first, count, to);
  if (dtype == Dtype::compact) {
    const int chunks = ceil_div(count, panels.chunk_inputs);
    return for_each_step(panels.header(place.panel, first), chunks, patches_of(panels), [&](int step, Words left, Words right) {
      const Words pairs = place.column ? right : left;
      to[2 * step] = first_bfloat16(pairs)[place.lane];
      to[2 * step + 1] = second_bfloat16(pairs)[place.lane];
    });
  }
  with_plain_format(dtype, [&]<class Format>(Format) {
    for (int i = 0; i < count; i += kLanes)
      store(to + i, read_terms<Format>(panels.at(place.panel) + place.column * kVecBytes, 2, place.lane, first + i));
  });
}

// Reading from the packed form lets tied embeddings share their memory with the head.
void embed(const Embed& op, int rows, Pool& pool) {
  const Matrix& table = op.table;
  const Panels panels = panels_of(table);
  pool.run(rows, [&](int row) {
    float* out = op.out + size_t(row) * table.x_width();
    const int index = op.token_ids[row] - op.first;
    if (index < 0 || index >= table.outputs) {
      std::memset(out, 0, table.x_width() * sizeof(float));
      return;
    }
    const Panels::Place place = panels.locate(index);
    const float scale = panels.trailer(place.panel).scale[place.column][place.lane];
    for (int first = 0; first < table.inputs; first += kBlockInputs) {
      const int count = lesser(kBlockInputs, table.inputs - first);
      float block[kBlockInputs];
      read_block(panels, place, first, count, block);
      for (int i = 0; i < count; ++i) {
        const int column = table.columns ? table.columns[first + i] : first + i;
        if (column >= 0) out[column] = block[i] * scale;
      }
    }
  });
}

}  // namespace
}  // namespace tune
