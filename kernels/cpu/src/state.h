// Reading and writing one request's recurrent state, which is a run of floats cut into pages.
#pragma once

#include "prefetch.h"

namespace tune {
namespace {

constexpr int padded_width(int width) { return round_up(width, kStateWidthMultiple); }

// Consecutive floats within one page.
struct StatePiece {
  float* data;
  int count;
};

// The floats that one recurrent op keeps for the request of a token.
class RequestState {
 public:
  RequestState(const PagedState& state, int token) : state_(state), blocks_(state.batch.blocks_of(token) + state.first_entry) {}

  // Returns as many of `count` floats from `first` on as lie in one page.
  StatePiece piece(int first, int count) const {
    const int page = (state_.offset + first) / state_.page_size, within = (state_.offset + first) % state_.page_size;
    return {state_.pages.row(blocks_[page]) + within, lesser(count, state_.page_size - within)};
  }

  void read(int first, int count, float* to) const {
    for_each_piece(first, count, [&](StatePiece own, int done) { std::memcpy(to + done, own.data, own.count * sizeof(float)); });
  }

  void write(int first, int count, const float* from) const {
    for_each_piece(first, count, [&](StatePiece own, int done) { std::memcpy(own.data, from + done, own.count * sizeof(float)); });
  }

 private:
  template <class Body>
  TUNE_INLINE void for_each_piece(int first, int count, const Body& body) const {
    for (int done = 0; done < count;) {
      const StatePiece own = piece(first + done, count - done);
      body(own, done);
      done += own.count;
    }
  }

  const PagedState& state_;
  const int32_t* blocks_;
};

}  // namespace
}  // namespace tune
