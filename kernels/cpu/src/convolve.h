// A causal convolution in which each channel has its own taps.
//
// A request's state is a ring of its latest inputs: the row of position p is p % (taps - 1 + max_pending).
#pragma once

#include "state.h"
#include "vecmath.h"

namespace tune {
namespace {

// A task takes so many tokens and channels. Only a request's first span reaches back into the ring.
constexpr int kSpanTokens = 32;
constexpr int kSpanChannels = 1024;
static_assert(kSpanTokens >= kMaxTaps);

// Some of one request's tokens, [first, end), among all of its tokens in the batch.
struct TokenSpan {
  int first, end;
  int request_first, request_end;
};

// For some channels of one token. `inputs` has a row for each tap. Meanwhile `next` is fetched.
TUNE_INLINE void convolve_row(const Convolve& op, const float* const* inputs, int channel, int width, const float* next, float* out) {
  const int taps = op.taps, stride = op.channels;
  const float *all_weights = op.weights + channel, *bias = op.bias ? op.bias + channel : nullptr;
  const bool has_silu = op.has_silu;
  // Several vectors at a time, since each sum is a chain of dependent steps.
  const auto compute = [&]<int Count>(Constant<Count>, int first, int left) {
    Vec sums[Count];
    TUNE_UNROLL for (int c = 0; c < Count; ++c) sums[c] = bias ? load_first(bias + first + c * kLanes, left) : Vec{};
    const float* weights = all_weights + first;
    for (int tap = 0; tap < taps; ++tap, weights += stride)
      TUNE_UNROLL for (int c = 0; c < Count; ++c)
        sums[c] = fma(load_first(inputs[tap] + first + c * kLanes, left), load_first(weights + c * kLanes, left), sums[c]);
    TUNE_UNROLL for (int c = 0; c < Count; ++c) {
      __builtin_prefetch(next + first + c * kLanes);
      store_first(out + first + c * kLanes, has_silu ? silu(sums[c]) : sums[c], left);
    }
  };
  int i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes) compute(Constant<4>{}, i, kLanes);
  for (; i < width; i += kLanes) compute(Constant<1>{}, i, width - i);
}

void convolve_span(const Convolve& op, const TokenSpan& span, int channel) {
  const TokenBatch& batch = op.state.batch;
  const int width = lesser(kSpanChannels, op.channels - channel), reach = op.taps - 1;
  const auto out_of = [&](int token) { return op.out + size_t(token) * op.channels + channel; };
  if (batch.table_rows[span.first] == batch.padding_row) {
    for (int token = span.first; token < span.end; ++token) std::memset(out_of(token), 0, width * sizeof(float));
    return;
  }

  alignas(kLineBytes) float earlier[kMaxTaps - 1][kSpanChannels];  // row i is of the position start - 1 - i
  if (span.first == span.request_first) {
    const RequestState ring(op.state, span.first);
    const int start = batch.positions[span.first], ring_rows = reach + op.state.max_pending;
    const auto place_of = [&](int position) { return position % ring_rows * padded_width(op.channels) + channel; };
    for (int i = 0; i < reach; ++i) {
      if (i < start) ring.read(place_of(start - 1 - i), width, earlier[i]);
      else std::memset(earlier[i], 0, width * sizeof(float));
    }
    for (int token = greater(span.first, span.request_end - ring_rows); token < span.request_end; ++token)
      ring.write(place_of(start + token - span.first), width, op.x.row(token) + channel);
  }

  for (int token = span.first; token < span.end; ++token) {
    const float* inputs[kMaxTaps];
    for (int tap = 0, from = token - reach; tap < op.taps; ++tap, ++from)
      inputs[tap] = from < span.request_first ? earlier[span.request_first - 1 - from] : op.x.row(from) + channel;
    const float* next = op.x.row(lesser(token + 1, span.end - 1)) + channel;
    convolve_row(op, inputs, channel, width, next, out_of(token));
  }
}

void convolve(const Convolve& op, int rows, Pool& pool) {
  auto* spans = reinterpret_cast<TokenSpan*>(pool.scratch(rows * sizeof(TokenSpan)));
  int count = 0;
  for (int begin = 0, end; begin < rows; begin = end) {
    end = op.state.batch.end_of_request(begin, rows);
    for (int first = begin; first < end; first += kSpanTokens) spans[count++] = {first, lesser(end, first + kSpanTokens), begin, end};
  }
  const int strips = ceil_div(op.channels, kSpanChannels);
  pool.run(count * strips, [&](int task) { convolve_span(op, spans[task / strips], task % strips * kSpanChannels); });
}

}  // namespace
}  // namespace tune
