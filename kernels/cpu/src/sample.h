// Gumbel-max sampling with top-k and top-p, without sorting. kernels/noise.py defines the noise.
#pragma once

#include "vecmath.h"

namespace tune {
namespace {

TUNE_INLINE Words scramble(Words x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

TUNE_INLINE Vec gumbel(uint64_t key, Ints token_ids) {
  const Words bits = scramble(scramble(Words(token_ids) ^ uint32_t(key)) + uint32_t(key >> 32));
  return -log(-log((to_float(Ints(bits >> 9)) + 0.5f) * 0x1p-23f));
}

class Logits {
 public:
  Logits(const float* values, int count) : values_(values), count_(count) {}

  int greedy() const {
    return best([](Vec x, Ints) { return x; });
  }

  int draw(float temperature, int top_k, float top_p, uint64_t key) const {
    const int likeliest = greedy();
    const float top = values_[likeliest], sharpness = 1 / temperature;
    if (!(top > -kInfinity && top < kInfinity)) return likeliest;
    const auto scaled = [&](Vec x) { return (x - top) * sharpness; };
    const auto mass_above = [&](float bound) { return sum([&](Vec x) { return x > bound ? exp2(scaled(x) * kLog2E) : Vec{}; }); };

    // Only logits above the bound may be drawn.
    float bound = top_k > 0 && top_k < count_ ? just_below_largest(top_k) : -kInfinity;
    const float nucleus = top_p < 1 ? top_p * mass_above(bound) : 0;
    // The winner among all is also the winner within the nucleus, if it lies inside. If it does not,
    // neither does any token that is no likelier, so those are dropped and the others race again.
    for (;;) {
      const int winner = best([&](Vec x, Ints ids) {
        const Ints racing = x > bound;
        return any(racing) ? (racing ? scaled(x) + gumbel(key, ids) : splat(-kInfinity)) : splat(-kInfinity);
      });
      if (top_p >= 1 || values_[winner] == top || mass_above(values_[winner]) < nucleus) return winner;
      bound = values_[winner];
    }
  }

 private:
  static TUNE_INLINE bool any(Ints mask) { return max_of(to_float(-mask)) > 0; }

  TUNE_INLINE Vec at(int i) const { return load_first(values_ + i, count_ - i, -kInfinity); }

  template <class Term>
  float sum(const Term& term) const {
    Vec total{};
    for (int i = 0; i < count_; i += kLanes) total += term(at(i));
    return sum_of(total);
  }

  // The lowest token id with the highest score.
  template <class Score>
  int best(const Score& score) const {
    Vec tops = splat(-kInfinity);
    Ints winners{}, ids = lane_numbers();
    for (int i = 0; i < count_; i += kLanes, ids += kLanes) {
      const Vec scores = score(at(i), ids);
      winners = scores > tops ? ids : winners;
      tops = greater(scores, tops);
    }
    const float top = max_of(tops);
    int winner = count_ - 1;
    for (int lane = 0; lane < kLanes; ++lane)
      if (tops[lane] == top) winner = lesser(winner, int(winners[lane]));
    return winner;
  }

  // A bound that the k largest logits and their ties exceed, by bisection over the floats in order.
  float just_below_largest(int k) const {
    const auto nth_float = [](int64_t n) {
      const uint32_t bits = n < 0 ? uint32_t(-n) | 0x80000000u : uint32_t(n);
      return load<float>(&bits);
    };
    int64_t low = -0x7f800000, high = 0x7f800000;  // the two infinities
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      const float bound = nth_float(middle);
      const float above = sum([&](Vec x) { return x > bound ? splat(1) : Vec{}; });
      if (above == float(k)) return bound;
      (above > float(k) ? low : high) = middle;
    }
    return nth_float(low);
  }

  const float* values_;
  int count_;
};

void sample(const Sample& op, int rows, Pool& pool) {
  pool.run(rows, [&](int row) {
    const Logits logits(op.logits + size_t(row) * op.vocab_size, op.vocab_size);
    op.out[row] = op.temperature[row] == 0
                      ? logits.greedy()
                      : logits.draw(op.temperature[row], op.top_k[row], op.top_p[row], uint64_t(op.noise_keys[row]));
  });
}

}  // namespace
}  // namespace tune
