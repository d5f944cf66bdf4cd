// The arithmetic of a scan, for a strip: a few columns of the state that share their keys, and fit the L1 cache.
//
// Columns are independent, and a lane's operations are the same whatever comes before or after its token. So chunks
// and replays do not change a bit.
#pragma once

#include "state.h"
#include "vecmath.h"

namespace tune {
namespace {

constexpr int kStripVectors = lesser(4, 32 / kLanes);
constexpr int kStripColumns = kStripVectors * kLanes;

using StripRow = Vec[kStripVectors];

// How a token changes the state. In Mamba-1, each row of the state has its own rates of decay.
enum class ScanRule { mamba, mamba_with_row_rates, delta };

// Prefetches the strip that comes next, as far as it lies in two pages. A pass takes a step for each row.
struct StripAhead {
  TUNE_INLINE void step() {
    if (piece.count <= 0) {
      if (then.count <= 0) return;
      piece = then;
      then.count = 0;
    }
    __builtin_prefetch(piece.data, 1, 2);
    piece.data += stride;
    piece.count -= stride;
  }

  StatePiece piece{}, then{};
  int stride = 0;  // in floats
};

// One token's operands, for the columns of a strip.
struct StripToken {
  const float* key;
  const float* query;     // null if the token is replayed
  const float* next_key;  // null if it is the last
  StripRow decays;        // with row rates, the step sizes
  StripRow updates;       // what the key is multiplied by
};

// A strip on its way through a request's tokens. Each pass reads its rows where the last one left them.
struct Strip {
  // Sets `recalled` for the first token.
  void recall(const float* key) {
    StripRow sums = {};
    StripAhead own = ahead;
    const float* from = rows;
    for (int k = 0; k < key_size; ++k, from += kStripColumns) {
      own.step();
      TUNE_UNROLL for (int c = 0; c < kStripVectors; ++c) sums[c] = fma(load(from + c * kLanes), splat(key[k]), sums[c]);
    }
    TUNE_UNROLL for (int c = 0; c < kStripVectors; ++c) recalled[c] = sums[c];
    ahead = own;
  }

  // Takes a token in, and moves the rows to `to`. The same pass sets `result` if the token has a query, and `recalled`
  // if the next token needs that. The last token may have a null `to`, and then its rows are dropped.
  template <ScanRule Rule>
  TUNE_INLINE void advance(const StripToken& token, float* to) {
    if (!to) return pass<Rule, true, false, false>(token, to);
    if constexpr (Rule == ScanRule::delta) {
      if (token.next_key) return token.query ? pass<Rule, true, true>(token, to) : pass<Rule, false, true>(token, to);
    }
    token.query ? pass<Rule, true, false>(token, to) : pass<Rule, false, false>(token, to);
  }

  template <ScanRule Rule, bool Answers, bool Recalls, bool Keeps = true>
  __attribute__((noinline)) void pass(const StripToken& token, float* to) {
    const float *key = token.key, *query = token.query, *next_key = token.next_key;
    StripRow answers = {}, sums = {}, decays, updates;
    TUNE_UNROLL for (int c = 0; c < kStripVectors; ++c) decays[c] = token.decays[c], updates[c] = token.updates[c];
    StripAhead own = ahead;
    const float* from = rows;
    rows = to;
    for (int k = 0, size = key_size; k < size; ++k) {
      own.step();
      const Vec key_term = splat(key[k]);
      const Vec query_term = splat(Answers ? query[k] : 0), next_term = splat(Recalls ? next_key[k] : 0);
      TUNE_UNROLL for (int c = 0; c < kStripVectors; ++c) {
        const Vec decay = Rule == ScanRule::mamba_with_row_rates ? exp(decays[c] * rates[k][c]) : decays[c];
        const Vec cell = fma(key_term, updates[c], load(from + k * kStripColumns + c * kLanes) * decay);
        if constexpr (Keeps) store(to + k * kStripColumns + c * kLanes, cell);
        if constexpr (Answers) add_product(answers[c], cell, query_term);
        if constexpr (Recalls) add_product(sums[c], cell, next_term);
      }
    }
    TUNE_UNROLL for (int c = 0; c < kStripVectors; ++c) result[c] = answers[c], recalled[c] = sums[c];
    ahead = own;
  }

  alignas(kLineBytes) float copy[kMaxScanKeySize * kStripColumns];  // for rows that are not to be stored, or not in place
  StripRow rates[kMaxScanKeySize];  // only with row rates
  StripRow result;                  // the state times the latest query
  StripRow recalled;                // the state times the coming key
  const float* rows;                // [key size][kStripColumns]: the copy, or the stored state
  int key_size;
  StripAhead ahead;
};

}  // namespace
}  // namespace tune
