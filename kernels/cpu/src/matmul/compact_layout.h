// Compact bfloat16: the same weights, to the bit, in 12 bits each.
//
// A bfloat16's high byte has its sign and most of its exponent, and takes few values within a block of a panel. So a
// block has a table of 16 high bytes, and a weight has its low byte and a 4-bit index into the table:
//
//   block = a CompactHeader, then a quad for each 4 inputs
//   quad  = 3 vectors that stand for two steps of bfloat16 cells: [indices][first step's low bytes][second step's]
//
// About one quad in a hundred has a high byte that the table lacks. All high bytes of such a quad are kept in a patch.
// The patches follow the last panel.
#pragma once

#include "byte_shuffles.h"
#include "plain.h"

namespace tune {
namespace {

constexpr int kQuadInputs = 4;
constexpr int kQuadBytes = 3 * kVecBytes;
constexpr int kBlockQuads = kBlockInputs / kQuadInputs;
constexpr int kChunkQuads = kChunkInputs<BFloat16> / kQuadInputs;

// A quad's high bytes, for each of its steps.
struct HighBytes {
  Words steps[2];
};

struct alignas(kVecBytes) CompactHeader {
  static constexpr int kMagnitudes = 8;

  uint8_t table[2 * kMagnitudes];  // the positive ones, and then the negative
  uint64_t patched;                // a bit for each quad
  uint32_t first_patch;            // of this block, among the matrix's
};

inline Panels compact_panels(const Matrix& matrix) { return {matrix, kChunkInputs<BFloat16>, 12, sizeof(CompactHeader)}; }
inline HighBytes* patches_of(const Panels& panels) { return reinterpret_cast<HighBytes*>(panels.at(panels.count)); }
TUNE_INLINE const CompactHeader& header_at(const Byte* block) { return *reinterpret_cast<const CompactHeader*>(block); }

TUNE_INLINE HighBytes looked_up(const CompactHeader& header, const Byte* quad) {
  const Words table = repeat_16_bytes(opaque(header.table)), indices = load<Words>(quad);
  return {look_up(table, indices & 0x0f0f0f0fu), look_up(table, indices >> 4 & 0x0f0f0f0fu)};
}

// For the quad with this number in its block, whether it has a patch or not.
TUNE_INLINE HighBytes high_bytes(const CompactHeader& header, const Byte* quad, int number, const HighBytes* patches) {
  if (__builtin_expect(!(header.patched >> number & 1), 1)) return looked_up(header, quad);
  return patches[header.first_patch + __builtin_popcountll(header.patched & ((uint64_t{1} << number) - 1))];
}

// Returns the bfloat16 cell of one step and column.
template <int Column>
TUNE_INLINE Words cell_of(const Byte* quad, const HighBytes& high, int step) {
  return zip_bytes<Column>(load<Words>(quad + (1 + step) * kVecBytes), high.steps[step]);
}

// Calls body(step, its two cells) for each step of a block's first `chunks`.
template <class Body>
TUNE_INLINE void for_each_step(const Byte* block, int chunks, const HighBytes* patches, const Body& body) {
  const CompactHeader& header = header_at(block);
  const Byte* quad = block + sizeof header;
  for (int number = 0; number < chunks * kChunkQuads; ++number, quad += kQuadBytes) {
    const HighBytes high = high_bytes(header, quad, number, patches);
    TUNE_UNROLL for (int step = 0; step < 2; ++step) body(2 * number + step, cell_of<0>(quad, high, step), cell_of<1>(quad, high, step));
  }
}

// Fills a table with the commonest high bytes among some cells.
inline void choose_table(const Byte* cells, int count, uint8_t* table) {
  uint16_t counts[4][128] = {};  // four tallies, so that an increment seldom waits for the one before it
  for (const Byte* end = cells + count * kVecBytes; cells != end; cells += 8)
    for (int i = 0; i < 4; ++i) ++counts[i][cells[2 * i + 1] & 127];
  uint32_t ranks[128];  // a magnitude's count, and below that the magnitude
  for (int i = 0; i < 128; ++i) ranks[i] = (counts[0][i] + counts[1][i] + counts[2][i] + counts[3][i]) << 8 | 128 | i;
  for (int entry = 0; entry < CompactHeader::kMagnitudes; ++entry) {
    uint32_t best = 0;
    for (uint32_t rank : ranks) best = greater(best, rank);
    table[entry] = best & 127;
    table[CompactHeader::kMagnitudes + entry] = uint8_t(best);
    ranks[best & 127] = 0;
  }
}

// Writes a block from its bfloat16 cells. Returns how many patches it needs, which it leaves in `patches`.
inline int compact_block(const Byte* cells, int quads, Byte* block, HighBytes* patches) {
  CompactHeader& header = *reinterpret_cast<CompactHeader*>(block);
  choose_table(cells, 4 * quads, header.table);
  header.patched = 0;
  Byte* quad = block + sizeof header;
  int count = 0;
  for (int number = 0; number < quads; ++number, quad += kQuadBytes) {
    Words indices{};
    for (int step = 0; step < 2; ++step, cells += kStepBytes) {
      const Words left = load<Words>(cells), right = load<Words>(cells + kVecBytes);
      store(quad + (1 + step) * kVecBytes, unzip_bytes<0>(left, right));
      const Bytes high = Bytes(patches[count].steps[step] = unzip_bytes<1>(left, right));
      Bytes index = high >> 4 & 8;
      for (uint8_t entry = 1; entry < CompactHeader::kMagnitudes; ++entry) index |= Bytes((high & 127) == header.table[entry]) & entry;
      indices |= Words(index) << 4 * step;
    }
    store(quad, indices);
    const HighBytes found = looked_up(header, quad);
    if (std::memcmp(&found, &patches[count], sizeof found) == 0) continue;
    header.patched |= uint64_t{1} << number;
    ++count;
  }
  return count;
}

}  // namespace
}  // namespace tune
