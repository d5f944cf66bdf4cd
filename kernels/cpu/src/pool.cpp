#include "pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace tune {
namespace {

// Long enough to bridge the gap between two ops, short enough to leave an idle core to the API server.
constexpr std::chrono::microseconds kSpinTime{100};

struct alignas(64) CacheLine {
  unsigned char bytes[64];
};

unsigned char* at_least(size_t bytes, std::vector<CacheLine>& memory) {
  const size_t lines = bytes / sizeof(CacheLine) + 1;
  if (memory.size() < lines) memory.resize(lines);
  return memory.data()->bytes;
}

// Attention keeps up to 1 MiB on the stack, and some systems give a thread less than that unless asked.
pthread_t start_thread(void* (*body)(void*), void* argument) {
  constexpr size_t kStackBytes = 8 << 20;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_t thread;
  const int error = pthread_create(&thread, &attributes, body, argument);
  pthread_attr_destroy(&attributes);
  if (error) throw std::system_error(error, std::generic_category());
  return thread;
}

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Waits for a condition on atomics: it spins briefly, then sleeps. The spin offers its core to others,
// since a thread that holds no task is the best one to give way to the API server.
class Signal {
 public:
  template <class Condition>
  void wait(const Condition& holds) {
    if (holds()) return;
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      for (int i = 0; i < 32; ++i) {
        if (holds()) return;
        relax();
      }
      std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, holds);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    { std::lock_guard lock(mutex_); }
    changed_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

// The tasks [begin, end) that nobody has taken, in one word.
class alignas(64) Range {
 public:
  void assign(uint64_t begin, uint64_t end) { bounds_.store(end << 32 | begin, std::memory_order_release); }

  // Returns -1 when the range is empty.
  int take(bool from_front) {
    uint64_t seen = bounds_.load(std::memory_order_relaxed);
    for (;;) {
      const uint32_t begin = uint32_t(seen), end = uint32_t(seen >> 32);
      if (begin == end) return -1;
      const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t{1} << 32);
      if (bounds_.compare_exchange_weak(seen, rest)) return int(from_front ? begin : end - 1);
    }
  }

 private:
  std::atomic<uint64_t> bounds_{0};
};

}  // namespace

struct Pool::State {
  explicit State(int threads) : ranges(threads) {}

  // The job is read only while holding one of its tasks, which keeps it from being replaced.
  void work(size_t self) {
    int done = 0;
    for (size_t i = 0; i < ranges.size(); ++i) {
      Range& range = ranges[(self + i) % ranges.size()];
      for (int task; (task = range.take(i == 0)) >= 0; ++done) call(context, task);
    }
    if (done > 0 && unfinished.fetch_sub(done) == done) finished.notify();
  }

  void serve() {
    const size_t self = ++serving;
    for (uint64_t seen = 0;;) {
      started.wait([&] { return jobs != seen; });
      seen = jobs;
      if (stopping) return;
      work(self);
    }
  }

  void stop() {
    stopping = true;
    ++jobs;
    started.notify();
    for (pthread_t worker : workers) pthread_join(worker, nullptr);
  }

  std::vector<Range> ranges;
  std::vector<pthread_t> workers;
  std::atomic<size_t> serving{0};  // how many workers have started
  std::vector<CacheLine> scratch, outer_scratch;
  void (*observer)(void*, int) = nullptr;
  void* observer_context = nullptr;
  alignas(64) std::atomic<uint64_t> jobs{0};
  void (*call)(const void*, int) = nullptr;
  const void* context = nullptr;
  std::atomic<bool> stopping{false};
  alignas(64) std::atomic<int> unfinished{0};
  alignas(64) Signal started;
  alignas(64) Signal finished;
};

Pool::Pool(int threads) : state_(new State(threads)) {
  try {
    const auto serve = [](void* state) -> void* {
      static_cast<State*>(state)->serve();
      return nullptr;
    };
    state_->workers.reserve(threads);
    for (int i = 1; i < threads; ++i) state_->workers.push_back(start_thread(serve, state_));
  } catch (...) {
    state_->stop();
    delete state_;
    throw;
  }
}

Pool::~Pool() {
  state_->stop();
  delete state_;
}

int Pool::threads() const { return int(state_->ranges.size()); }

void Pool::observe(void (*observer)(void*, int), void* context) {
  state_->observer = observer;
  state_->observer_context = context;
}

unsigned char* Pool::scratch(size_t bytes) { return at_least(bytes, state_->scratch); }
unsigned char* Pool::outer_scratch(size_t bytes) { return at_least(bytes, state_->outer_scratch); }

void Pool::dispatch(int count, void (*call)(const void*, int), const void* context) {
  State& state = *state_;
  const uint64_t threads = state.ranges.size();
  if (state.observer) state.observer(state.observer_context, count);
  if (count <= 1 || threads == 1) {
    for (int i = 0; i < count; ++i) call(context, i);
    return;
  }
  state.call = call;
  state.context = context;
  state.unfinished = count;
  for (uint64_t i = 0; i < threads; ++i) state.ranges[i].assign(count * i / threads, count * (i + 1) / threads);
  ++state.jobs;
  state.started.notify();
  state.work(0);
  state.finished.wait([&] { return state.unfinished == 0; });
}

}  // namespace tune
