// Ops on rows of logits: edits and masks, Gumbel-max sampling and log-probabilities, none of which sorts.
// kernels/noise.py defines the noise.
#pragma once

#include "vecmath.h"

namespace tune {
namespace {

TUNE_INLINE Words scramble(Words x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

TUNE_INLINE Vec uniform(uint64_t key, Ints token_ids) {
  const Words bits = scramble(scramble(Words(token_ids) ^ uint32_t(key)) + uint32_t(key >> 32));
  return (to_float(Ints(bits >> 9)) + 0.5f) * 0x1p-23f;
}

TUNE_INLINE Vec gumbel(Vec u) { return -log(-log(u)); }

// An upper bound on gumbel(u), rounding included: -ln u >= 1 - u, and a float's bits never overstate its logarithm.
TUNE_INLINE Vec gumbel_ceiling(Vec u) {
  return fma(to_float(Ints(splat(1)) - Ints(1.0f - u)), splat(kLn2 * 0x1p-23f), splat(0.01f));
}

// One row of logits, and the ops on it.
class Logits {
 public:
  Logits(const float* values, int count) : values_(values), count_(count) {}

  // The lowest token id with the highest logit, or -1 if that is not finite.
  int greedy() const {
    Vec tops[4] = {splat(-kInfinity), splat(-kInfinity), splat(-kInfinity), splat(-kInfinity)};
    for (int i = 0; i < count_; i += 4 * kLanes)
      TUNE_UNROLL for (int j = 0; j < 4; ++j) tops[j] = greater(at(i + j * kLanes), tops[j]);
    const float top = max_of(greater(greater(tops[0], tops[1]), greater(tops[2], tops[3])));
    if (top == kInfinity || top == -kInfinity) return -1;
    int token = 0;
    while (!any_above(at(token), splat(just_below(top)))) token += kLanes;
    while (values_[token] != top) ++token;
    return token;
  }

  int draw(float temperature, float min_p, int top_k, float top_p, uint64_t key) const {
    const int likeliest = greedy();
    if (likeliest < 0) return likeliest;
    const float top = values_[likeliest], sharpness = 1 / temperature;

    float bound = bound_of(top, temperature, min_p, top_k);
    const float nucleus = top_p < 1 ? top_p * mass_above(bound, top, sharpness) : 0;
    // The winner among all is also the winner within the nucleus, if it lies inside. If it does not,
    // neither does any token that is no likelier, so those are dropped and the rest are sampled again.
    for (;;) {
      const int winner = race(bound, likeliest, sharpness, key);
      bound = values_[winner];
      if (top_p >= 1 || bound == top || mass_above(bound, top, sharpness) < nucleus) return winner;
    }
  }

  // The distribution that `draw` samples from, or zeros where it gives -1.
  void probabilities(float temperature, float min_p, int top_k, float top_p, float* out) const {
    const int likeliest = greedy();
    if (likeliest < 0 || temperature == 0) {
      for (int token = 0; token < count_; ++token) out[token] = token == likeliest;
      return;
    }
    const float top = values_[likeliest], sharpness = 1 / temperature;
    float bound = bound_of(top, temperature, min_p, top_k);
    for (int i = 0; i < count_; i += kLanes)
      store_first(out + i, at(i) > bound ? exp2((at(i) - top) * (sharpness * kLog2E)) : Vec{}, count_ - i);
    const auto weight_above = [&](float level) {
      Vec total{};
      for (int i = 0; i < count_; i += kLanes) total += at(i) > level ? load_first(out + i, count_ - i) : Vec{};
      return sum_of(total);
    };
    if (top_p < 1) {  // the highest bound above which a whole nucleus lies
      const float nucleus = top_p * weight_above(bound);
      int64_t low = place_of(bound), high = place_of(top);
      while (high - low > 1) {
        const int64_t middle = (low + high) / 2;
        (weight_above(nth_float(middle)) >= nucleus ? low : high) = middle;
      }
      bound = nth_float(low);
    }
    const float share = 1 / weight_above(bound);
    for (int i = 0; i < count_; i += kLanes)
      store_first(out + i, at(i) > bound ? load_first(out + i, count_ - i) * share : Vec{}, count_ - i);
  }

  // Fills in the target and then the `count` likeliest tokens. Returns the target's rank.
  int score(int target, int count, int32_t* ids, float* logprobs) const {
    ids[0] = target, logprobs[0] = values_[target];
    const float top = values_[greater(greedy(), 0)];
    const float log_total = __builtin_logf(mass_above(-kInfinity, top, 1));
    list_likeliest(count, ids + 1, logprobs + 1);
    for (int i = 0; i <= count; ++i) logprobs[i] = logprobs[i] - top - log_total;
    return 1 + int(count_above(values_[target]));
  }

 private:
  // Numbers the floats in rising order, with zero at 0.
  static float nth_float(int64_t n) {
    const uint32_t bits = n < 0 ? uint32_t(-n) | 0x80000000u : uint32_t(n);
    return load<float>(&bits);
  }

  static int64_t place_of(float x) {
    const int64_t size = load<uint32_t>(&x) & 0x7fffffffu;
    return x < 0 ? -size : size;
  }

  static float just_below(float x) { return x == -kInfinity ? x : nth_float(place_of(x) - 1); }

  // Only logits above this pass min-p and top-k.
  float bound_of(float top, float temperature, float min_p, int top_k) const {
    const float bound = top_k > 0 && top_k < count_ ? just_below_largest(top_k) : -kInfinity;
    return min_p > 0 ? greater(bound, just_below(top + temperature * __builtin_logf(min_p))) : bound;
  }

  TUNE_INLINE Vec at(int i) const { return load_first(values_ + i, count_ - i, -kInfinity); }

  template <class Term>
  TUNE_INLINE float sum(const Term& term) const {
    Vec total{};
    for (int i = 0; i < count_; i += kLanes) total += term(at(i));
    return sum_of(total);
  }

  float count_above(float bound) const {
    return sum([&](Vec x) { return x > bound ? splat(1) : Vec{}; });
  }

  float mass_above(float bound, float top, float sharpness) const {
    return sum([&](Vec x) { return x > bound ? exp2((x - top) * (sharpness * kLog2E)) : Vec{}; });
  }

  // The token above the bound whose scaled logit plus noise is highest. It starts from the likeliest
  // token's score, and few others come near enough to that to need their exact noise.
  int race(float bound, int likeliest, float sharpness, uint64_t key) const {
    const float top = values_[likeliest];
    int winner = likeliest;
    float mark = gumbel(uniform(key, likeliest + Ints{}))[0];
    Ints ids = lane_numbers();
    for (int i = 0; i < count_; i += kLanes, ids += kLanes) {
      const Vec x = at(i);
      if (!any_above(x, splat(bound))) continue;
      const Vec scaled = (x - top) * sharpness, u = uniform(key, ids);
      if (!any_above(scaled + gumbel_ceiling(u), splat(mark))) continue;
      const Vec scores = scaled + gumbel(u);
      for (int lane = 0; lane < kLanes; ++lane)
        if (x[lane] > bound && scores[lane] > mark) mark = scores[lane], winner = i + lane;
    }
    return winner;
  }

  // An insertion sort, which few tokens get into. Of equal logits, the lower id comes first.
  void list_likeliest(int count, int32_t* ids, float* logits) const {
    for (int place = 0; place < count; ++place) ids[place] = place, logits[place] = -kInfinity;
    for (int i = 0; i < count_ && count > 0; i += kLanes) {
      if (!any_above(at(i), splat(logits[count - 1]))) continue;
      for (int token = i; token < lesser(count_, i + kLanes); ++token) {
        int place = count;
        for (; place > 0 && values_[token] > logits[place - 1]; --place)
          if (place < count) ids[place] = ids[place - 1], logits[place] = logits[place - 1];
        if (place < count) ids[place] = token, logits[place] = values_[token];
      }
    }
  }

  // A bound that the k largest logits and their ties exceed, by bisection over the floats in order.
  float just_below_largest(int k) const {
    int64_t low = -0x7f800000, high = 0x7f800000;  // the two infinities
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      const float above = count_above(nth_float(middle));
      if (above == float(k)) return nth_float(middle);
      (above > float(k) ? low : high) = middle;
    }
    return nth_float(low);
  }

  const float* values_;
  int count_;
};

void edit_logits(const EditLogits& op, int rows, Pool& pool) {
  pool.run(rows, [&](int i) {
    float* logits = op.logits + size_t(op.rows[i]) * op.vocab_size;
    for (int edit = i ? op.edit_ends[i - 1] : 0; edit < op.edit_ends[i]; ++edit) logits[op.token_ids[edit]] += op.biases[edit];
    if (op.mask_of[i] < 0) return;
    const uint32_t* mask = op.masks + size_t(op.mask_of[i]) * ceil_div(op.vocab_size, 32);
    const Words lane_bits = splat_word(1) << Words(lane_numbers());
    for (int token = 0, left = op.vocab_size; left > 0; token += kLanes, left -= kLanes) {
      const Words allowed = splat_word(mask[token / 32] >> token % 32) & lane_bits;
      store_first(logits + token, allowed != 0 ? load_first(logits + token, left) : splat(-kInfinity), left);
    }
  });
}

// A task has a count for each token of the vocabulary, and touches only those in a history.
void penalise(const Penalise& op, int rows, Pool& pool) {
  constexpr int32_t kDone = -1;
  const int tasks = lesser(rows, pool.threads());
  auto* all_counts = reinterpret_cast<int32_t*>(pool.scratch(sizeof(int32_t) * tasks * op.vocab_size));
  pool.run(tasks, [&](int task) {
    int32_t* counts = all_counts + size_t(task) * op.vocab_size;
    for (int i = task; i < rows; i += tasks) {
      float* logits = op.logits + size_t(op.rows[i]) * op.vocab_size;
      const int32_t *history = op.histories + size_t(op.history_of[i]) * op.history_width, *end = history + op.lengths[i];
      const auto [repetition, frequency, presence] = op.strengths[i];
      for (const int32_t* token = history; token < end; ++token) counts[*token] = 0;
      for (int position = op.prompt_lens[i]; position < op.lengths[i]; ++position) ++counts[history[position]];
      for (const int32_t* token = history; token < end; ++token) {
        const int32_t count = counts[*token];
        if (count == kDone) continue;
        counts[*token] = kDone;
        const float x = logits[*token];
        logits[*token] = (x > 0 ? x / repetition : x * repetition) - (count ? presence + frequency * float(count) : 0);
      }
    }
  });
}

void sample(const Sample& op, int rows, Pool& pool) {
  pool.run(rows, [&](int row) {
    const Logits logits(op.logits + size_t(row) * op.vocab_size, op.vocab_size);
    op.out[row] = op.temperature[row] == 0 ? logits.greedy()
                                           : logits.draw(op.temperature[row], op.min_p[row], op.top_k[row],
                                                         op.top_p[row], uint64_t(op.noise_keys[row]));
  });
}

void probabilities(const Probabilities& op, int rows, Pool& pool) {
  pool.run(rows, [&](int row) {
    const size_t first = size_t(row) * op.vocab_size;
    Logits(op.logits + first, op.vocab_size)
        .probabilities(op.temperature[row], op.min_p[row], op.top_k[row], op.top_p[row], op.out + first);
  });
}

void score(const Score& op, int rows, Pool& pool) {
  pool.run(rows, [&](int i) {
    const Logits logits(op.logits + size_t(op.rows[i]) * op.vocab_size, op.vocab_size);
    const size_t first = size_t(i) * (op.count + 1);
    op.ranks[i] = logits.score(op.targets[i], op.count, op.token_ids + first, op.logprobs + first);
  });
}

}  // namespace
}  // namespace tune
