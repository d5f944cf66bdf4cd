// A scan over each request's tokens: Mamba's, or the gated delta rule.
//
// A request's state is its strips, each [key size][its columns], and then a ring of pending tokens:
//
//   slot of position p = p % max_pending
//   slot = key, value, each head's decay, each head's gain; all padded
//
// A first round of tasks copies the pending tokens out of the ring, and computes the new tokens' decays and gains. In
// the second, a task takes one strip through all of a request's tokens, or else writes the request's ring.
#pragma once

#include "rows.h"
#include "scan_strip.h"

namespace tune {
namespace {

// One request's part in a scan. Its tokens are numbered from the first replayed one.
struct ScanRun {
  int tokens() const { return replayed + rows; }

  int first_row, rows;      // in the batch
  int stored_at, store_at;  // how many tokens the stored state has taken in, before and after
  int replayed;
  int first_replayed;  // among the replayed tokens of all requests
};

// What changes the state for one token, for all heads.
struct ScanToken {
  float *key, *value;
  float* decays;  // with row rates, the step sizes
  float* gains;   // the step sizes in Mamba, and the strengths in the delta rule
};

// The columns of one strip, and the heads that they belong to.
class StripColumns {
 public:
  StripColumns(const ScanWeights& weights, int strip) : head_size_(weights.head_size) {
    const int group_width = weights.heads * weights.head_size / weights.groups, strips = ceil_div(group_width, kStripColumns);
    const int group = strip / strips, within = strip % strips * kStripColumns;
    first = group * group_width + within;
    count = lesser(kStripColumns, group_width - within);
    first_key = group * weights.key_size;
    for (int i = 0, head = first / head_size_, end = (head + 1) * head_size_; i < kStripColumns; ++i) {
      if (i < count && first + i == end) ++head, end += head_size_;
      heads_[i] = head;
    }
  }

  static int strips(const ScanWeights& weights) {
    return weights.groups * ceil_div(weights.heads * weights.head_size / weights.groups, kStripColumns);
  }

  // Returns vector `c` of a row that has a number for each column.
  TUNE_INLINE Vec read(const float* row, int c) const { return load_first(row + first + c * kLanes, count - c * kLanes); }

  // Likewise for a row that has a number for each head.
  TUNE_INLINE Vec spread(const float* row, int c) const {
    const int* heads = heads_ + c * kLanes;
    if (heads[0] == heads[kLanes - 1]) return splat(row[heads[0]]);
    if (head_size_ == 1) return read(row, c);
    float lanes[kLanes];
    for (int i = 0; i < kLanes; ++i) lanes[i] = row[heads[i]];
    return load(lanes);
  }

  int first_head() const { return heads_[0]; }

  int first, count;
  int first_key;  // of its group, in a token's keys and queries

 private:
  int head_size_;
  int heads_[kStripColumns];
};

// One call of a scan.
class Scanner {
 public:
  Scanner(const Scan& op, int rows, Pool& pool)
      : op_(op), weights_(op.weights), pool_(pool), rows_(rows), width_(weights_.heads * weights_.head_size),
        key_width_(weights_.groups * weights_.key_size), heads_width_(padded_width(weights_.heads)),
        slot_floats_(padded_width(key_width_) + padded_width(width_) + 2 * heads_width_) {
    runs_ = reinterpret_cast<ScanRun*>(pool.outer_scratch(rows * sizeof(ScanRun)));
    const int replayed = find_runs();
    const size_t gate_floats = size_t(rows) * 2 * heads_width_;
    gates_ = reinterpret_cast<float*>(pool.scratch((gate_floats + size_t(replayed) * slot_floats_) * sizeof(float)));
    replayed_ = gates_ + gate_floats;
  }

  void run() const {
    // A head's gates take about as long as eight floats of a simple op.
    for_each_row(rows_, 8 * heads_width_, pool_, [&](int row) { prepare(row); });
    const int strips = StripColumns::strips(weights_);
    pool_.run(num_runs_ * (strips + 1), [&](int task) {
      const ScanRun& run = runs_[task / (strips + 1)];
      const int strip = task % (strips + 1);
      if (strip == strips) keep_pending(run);
      else if (op_.strengths.data) run_strip<ScanRule::delta>(run, strip);
      else if (weights_.has_row_rates) run_strip<ScanRule::mamba_with_row_rates>(run, strip);
      else run_strip<ScanRule::mamba>(run, strip);
    });
  }

 private:
  // Lists the requests but for padding, and returns how many tokens they replay.
  int find_runs() {
    const TokenBatch& batch = op_.state.batch;
    int replayed = 0;
    for (int begin = 0, end; begin < rows_; begin = end) {
      end = batch.end_of_request(begin, rows_);
      if (batch.table_rows[begin] == batch.padding_row) continue;
      const int32_t* settled = op_.settled + 2 * batch.table_rows[begin];
      const int pending = greater(batch.positions[begin] - settled[0], 0);
      runs_[num_runs_++] = {begin, end - begin, settled[0], settled[1], pending, replayed};
      replayed += pending;
    }
    return replayed;
  }

  ScanToken token_in_slot(float* slot) const {
    float *value = slot + padded_width(key_width_), *decays = value + padded_width(width_);
    return {slot, value, decays, decays + heads_width_};
  }

  ScanToken token_in_row(int row) const {
    float* decays = gates_ + size_t(row) * 2 * heads_width_;
    return {op_.keys.row(row), op_.values.row(row), decays, decays + heads_width_};
  }

  float* replayed_slot(const ScanRun& run, int index) const { return replayed_ + size_t(run.first_replayed + index) * slot_floats_; }

  TUNE_INLINE ScanToken token_of(const ScanRun& run, int index) const {
    return index < run.replayed ? token_in_slot(replayed_slot(run, index)) : token_in_row(run.first_row + index - run.replayed);
  }

  int slot_of(int position) const { return weights_.key_size * padded_width(width_) + position % op_.state.max_pending * slot_floats_; }

  // Computes a row's decays and gains. A request's first row also fetches its pending tokens.
  void prepare(int row) const {
    const TokenBatch& batch = op_.state.batch;
    if (batch.table_rows[row] == batch.padding_row) {
      std::memset(op_.out + size_t(row) * width_, 0, width_ * sizeof(float));
      return;
    }
    const ScanToken token = token_in_row(row);
    for (int i = 0; i < weights_.heads; i += kLanes) {
      const int left = weights_.heads - i;
      const Vec biased = load_first(op_.steps.row(row) + i, left) + load_first(weights_.step_biases + i, left);
      const Vec step = clamp(softplus(biased), weights_.least_step, weights_.most_step);
      store(token.decays + i, weights_.has_row_rates ? step : keep_nan(step, exp(step * load_first(weights_.rates + i, left))));
      store(token.gains + i, op_.strengths.data ? sigmoid(load_first(op_.strengths.row(row) + i, left)) : step);
    }
    if (row > 0 && batch.table_rows[row - 1] == batch.table_rows[row]) return;
    const ScanRun* run = runs_;
    while (run->first_row != row) ++run;
    const RequestState state(op_.state, row);
    for (int i = 0; i < run->replayed; ++i) state.read(slot_of(run->stored_at + i), slot_floats_, replayed_slot(*run, i));
  }

  void keep_pending(const ScanRun& run) const {
    const RequestState state(op_.state, run.first_row);
    const int first = greater(greater(run.replayed, run.store_at - run.stored_at), run.tokens() - op_.state.max_pending);
    for (int index = first; index < run.tokens(); ++index) {
      const ScanToken token = token_of(run, index);
      const int key = slot_of(run.stored_at + index), value = key + padded_width(key_width_), decays = value + padded_width(width_);
      state.write(key, key_width_, token.key);
      state.write(value, width_, token.value);
      state.write(decays, weights_.heads, token.decays);
      state.write(decays + heads_width_, weights_.heads, token.gains);
    }
  }

  // Returns a strip's place in the state, if passes can work there: it must be whole, and within one page.
  float* in_place(const RequestState& state, const StripColumns& columns) const {
    const StatePiece piece = state.piece(columns.first * weights_.key_size, columns.count * weights_.key_size);
    return piece.count == kStripColumns * weights_.key_size ? piece.data : nullptr;
  }

  void read_strip(const RequestState& state, const StripColumns& columns, float* to) const {
    const int size = weights_.key_size, first = columns.first * size;
    if (columns.count == kStripColumns) return state.read(first, size * kStripColumns, to);
    std::memset(to, 0, size * sizeof(StripRow));
    for (int k = 0; k < size; ++k) state.read(first + k * columns.count, columns.count, to + k * kStripColumns);
  }

  void write_strip(const RequestState& state, const StripColumns& columns, const float* from) const {
    const int size = weights_.key_size, first = columns.first * size;
    if (columns.count == kStripColumns) return state.write(first, size * kStripColumns, from);
    for (int k = 0; k < size; ++k) state.write(first + k * columns.count, columns.count, from + k * kStripColumns);
  }

  // The requests are spread over all passes, so that memory is busy during each of them.
  StripAhead strip_after(const RequestState& state, const StripColumns& columns, int passes) const {
    const int size = weights_.key_size, first = columns.first + columns.count;
    const int floats = lesser(kStripColumns, width_ - first) * size;
    StripAhead ahead;
    if (floats) ahead.piece = state.piece(first * size, floats);
    if (ahead.piece.count < floats) ahead.then = state.piece(first * size + ahead.piece.count, floats - ahead.piece.count);
    ahead.stride = lesser(ceil_div(kStripColumns, passes), int(kLineBytes / sizeof(float)));
    return ahead;
  }

  // A strip's share of a row lies too far from that of the row before for the hardware to foresee.
  TUNE_INLINE void request_row(int row, const StripColumns& columns) const {
    constexpr int kLineFloats = kLineBytes / sizeof(float);
    const ScanToken token = token_in_row(row);
    for (int i = columns.first_key; i < columns.first_key + weights_.key_size; i += kLineFloats) {
      __builtin_prefetch(token.key + i);
      __builtin_prefetch(op_.queries.row(row) + i);
    }
    for (int i = 0; i < kStripColumns; i += kLineFloats) {
      __builtin_prefetch(token.value + columns.first + i);
      __builtin_prefetch(token.decays + columns.first_head() + i);
      __builtin_prefetch(token.gains + columns.first_head() + i);
      __builtin_prefetch(op_.out + size_t(row) * width_ + columns.first + i, 1);
    }
  }

  template <ScanRule Rule>
  void run_strip(const ScanRun& run, int number) const {
    const StripColumns columns(weights_, number);
    const RequestState state(op_.state, run.first_row);
    float* const stored = in_place(state, columns);
    Strip strip;
    strip.key_size = weights_.key_size;
    strip.ahead = strip_after(state, columns, run.tokens() + (Rule == ScanRule::delta));
    strip.rows = run.stored_at && stored ? stored : strip.copy;
    if (!run.stored_at) std::memset(strip.copy, 0, weights_.key_size * sizeof(StripRow));
    else if (!stored) read_strip(state, columns, strip.copy);
    for (int k = 0; Rule == ScanRule::mamba_with_row_rates && k < weights_.key_size; ++k)
      for (int c = 0; c < kStripVectors; ++c) strip.rates[k][c] = columns.spread(weights_.rates + k * weights_.heads, c);
    if constexpr (Rule == ScanRule::delta) strip.recall(token_of(run, 0).key + columns.first_key);

    for (int index = 0; index < run.tokens(); ++index) {
      const int row = run.first_row + index - run.replayed;
      if (index + 2 >= run.replayed && index + 2 < run.tokens()) request_row(row + 2, columns);
      const ScanToken token = token_of(run, index);
      StripToken own;
      own.key = token.key + columns.first_key;
      own.query = index < run.replayed ? nullptr : op_.queries.row(row) + columns.first_key;
      own.next_key = index + 1 < run.tokens() ? token_of(run, index + 1).key + columns.first_key : nullptr;
      TUNE_UNROLL for (int c = 0; c < kStripVectors; ++c) {
        own.decays[c] = columns.spread(token.decays, c);
        Vec value = columns.read(token.value, c);
        if constexpr (Rule == ScanRule::delta) value -= strip.recalled[c] * own.decays[c];
        own.updates[c] = value * columns.spread(token.gains, c);
      }
      const bool settles = run.stored_at + index + 1 == run.store_at;
      if (settles) strip.advance<Rule>(own, stored ? stored : strip.copy);
      else strip.advance<Rule>(own, own.next_key ? strip.copy : nullptr);
      if (settles && !stored) write_strip(state, columns, strip.copy);
      for (int c = 0; own.query && c < kStripVectors; ++c) {
        Vec result = strip.result[c];
        if (weights_.skips) result = fma(columns.spread(weights_.skips, c), columns.read(token.value, c), result);
        store_first(op_.out + size_t(row) * width_ + columns.first + c * kLanes, result, columns.count - c * kLanes);
      }
    }
  }

  const Scan& op_;
  const ScanWeights& weights_;
  Pool& pool_;
  const int rows_;
  const int width_, key_width_;  // of a token's values and of its keys
  const int heads_width_;        // padded
  const int slot_floats_;
  ScanRun* runs_;
  int num_runs_ = 0;
  float* gates_;     // [rows][decays, then gains]
  float* replayed_;  // a copy of each replayed token's slot
};

void scan(const Scan& op, int rows, Pool& pool) { Scanner(op, rows, pool).run(); }

}  // namespace
}  // namespace tune
