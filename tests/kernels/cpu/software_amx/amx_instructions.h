// AMX's instructions in plain C++, as Intel's manual describes them. It aborts where the hardware would fault.
#pragma once

#include <cstdlib>

#include "vec.h"

namespace tune {
namespace {

struct AmxConfig {
  uint16_t bytes[16] = {};
  uint8_t rows[16] = {};
};

thread_local AmxConfig config;
thread_local Byte tiles[8][16][kLineBytes];

inline void require(bool condition) {
  if (!condition) std::abort();
}

inline void amx_configure(const AmxConfig& given) {
  for (int i = 0; i < 8; ++i) require(given.rows[i] <= 16 && given.bytes[i] <= kLineBytes && given.bytes[i] % 4 == 0);
  config = given;
  std::memset(tiles, 0, sizeof tiles);
}

inline void amx_release() { config = {}; }

template <int Register>
void amx_clear() {
  require(config.rows[Register] > 0);
  std::memset(tiles[Register], 0, sizeof tiles[Register]);
}

template <int Register>
void amx_load(const void* from, size_t stride) {
  amx_clear<Register>();
  for (int r = 0; r < config.rows[Register]; ++r)
    std::memcpy(tiles[Register][r], static_cast<const Byte*>(from) + r * stride, config.bytes[Register]);
}

template <int Register>
void amx_stream(const void* from, size_t stride) { amx_load<Register>(from, stride); }

template <int Register>
void amx_store(void* to, size_t stride) {
  require(config.rows[Register] > 0);
  for (int r = 0; r < config.rows[Register]; ++r)
    std::memcpy(static_cast<Byte*>(to) + r * stride, tiles[Register][r], config.bytes[Register]);
}

// Calls add(sum, four bytes of the left, four bytes of the right) for each term of each sum.
template <class Add>
void for_each_term(int sums, int left, int right, const Add& add) {
  require(config.rows[sums] > 0 && config.rows[sums] == config.rows[left]);
  require(config.bytes[sums] == config.bytes[right] && config.bytes[left] == 4 * config.rows[right]);
  for (int r = 0; r < config.rows[sums]; ++r)
    for (int k = 0; k < config.rows[right]; ++k)
      for (int at = 0; at < config.bytes[sums]; at += 4) add(&tiles[sums][r][at], &tiles[left][r][4 * k], &tiles[right][k][at]);
}

template <int Sums, int Left, int Right>
void amx_dot_bfloat16() {
  for_each_term(Sums, Left, Right, [](Byte* sum, const Byte* a, const Byte* b) {
    const auto widened = [](const Byte* from) { return __builtin_bit_cast(float, uint32_t(load<uint16_t>(from)) << 16); };
    store(sum, load<float>(sum) + widened(a) * widened(b) + widened(a + 2) * widened(b + 2));
  });
}

template <int Sums, int Left, int Right>
void amx_dot_int8() {
  for_each_term(Sums, Left, Right, [](Byte* sum, const Byte* a, const Byte* b) {
    for (int i = 0; i < 4; ++i) store(sum, load<int32_t>(sum) + int8_t(a[i]) * b[i]);
  });
}

}  // namespace
}  // namespace tune
