#include "exchange.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <numeric>
#include <thread>

namespace tune {
namespace {

// Ranks arrive almost together, unless one has lost its core for a while.
constexpr std::chrono::milliseconds kSpinTime{5};
constexpr std::chrono::microseconds kNap{100};
constexpr size_t kTaskFloats = 8192;

template <class Body>
void in_pieces(size_t floats, Pool& pool, const Body& body) {
  pool.run(int((floats + kTaskFloats - 1) / kTaskFloats),
           [&](int task) { body(task * kTaskFloats, std::min(floats, (task + 1) * kTaskFloats)); });
}

}  // namespace

struct alignas(128) Exchange::Counter {
  std::atomic<size_t> round;
};

size_t Exchange::bytes(int ranks, size_t slot_floats) {
  return ranks * (sizeof(Counter) + 2 * slot_floats * sizeof(float));
}

Exchange::Exchange(void* memory, int rank, int ranks, size_t slot_floats)
    : counters_(static_cast<Counter*>(memory)),
      slots_(reinterpret_cast<float*>(counters_ + ranks)),
      rank_(rank),
      ranks_(ranks),
      slot_floats_(slot_floats) {}

float* Exchange::slot(int rank) const { return slots_ + (2 * rank + round_ % 2) * slot_floats_; }

// A barrier, with no timeout. If a rank has died, the process that started it ends the others.
void Exchange::publish(const float* x, size_t floats, Pool& pool) {
  ++round_;
  in_pieces(floats, pool, [&](size_t begin, size_t end) { std::copy(x + begin, x + end, slot(rank_) + begin); });
  counters_[rank_].round.store(round_, std::memory_order_release);
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int rank = 0; rank < ranks_; ++rank) {
    while (counters_[rank].round.load(std::memory_order_acquire) < round_) {
      if (std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      else std::this_thread::sleep_for(kNap);
    }
  }
}

void Exchange::sum(const float* x, int rows, int width, float* out, Pool& pool) {
  const size_t total = size_t(rows) * width;
  for (size_t first = 0; first < total; first += slot_floats_) {
    const size_t floats = std::min(slot_floats_, total - first);
    publish(x + first, floats, pool);
    in_pieces(floats, pool, [&](size_t begin, size_t end) {
      float* sums = out + first;
      std::copy(slot(0) + begin, slot(0) + end, sums + begin);
      for (int rank = 1; rank < ranks_; ++rank)
        std::transform(sums + begin, sums + end, slot(rank) + begin, sums + begin, std::plus<>());
    });
  }
}

void Exchange::gather(const float* x, int rows, const std::vector<int>& widths, float* out, Pool& pool) {
  const size_t own = widths[rank_], total = std::accumulate(widths.begin(), widths.end(), size_t{0});
  const int at_once = int(slot_floats_ / *std::max_element(widths.begin(), widths.end()));
  for (int first = 0; first < rows; first += at_once) {
    const int count = std::min(at_once, rows - first);
    publish(x + first * own, count * own, pool);
    pool.run(count, [&](int row) {
      float* to = out + (first + row) * total;
      for (int rank = 0; rank < ranks_; ++rank)
        to = std::copy_n(slot(rank) + size_t(row) * widths[rank], widths[rank], to);
    });
  }
}

}  // namespace tune
