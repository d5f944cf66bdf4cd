// All-reduce and all-gather among the processes of one machine, through shared memory.
#pragma once

#include <cstddef>
#include <vector>

#include "pool.h"

namespace tune {

// One process's view of the shared memory: a counter and two slots for each rank. Rounds alternate between the slots,
// so one wait a round is enough: whoever writes a slot again has seen all others arrive at the round after it.
class Exchange {
 public:
  static size_t bytes(int ranks, size_t slot_floats);
  Exchange(void* memory, int rank, int ranks, size_t slot_floats);

  // Adds the ranks' rows in rank order, so that all get the same bits.
  void sum(const float* x, int rows, int width, float* out, Pool& pool);
  // Puts the ranks' rows side by side.
  void gather(const float* x, int rows, const std::vector<int>& widths, float* out, Pool& pool);

 private:
  struct Counter;
  void publish(const float* x, size_t floats, Pool& pool);
  float* slot(int rank) const;

  Counter* counters_;
  float* slots_;
  int rank_, ranks_;
  size_t slot_floats_, round_ = 0;
};

}  // namespace tune
