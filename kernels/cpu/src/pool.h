// The threads that run a kernel's tasks.
#pragma once

#include <cstddef>

namespace tune {

// A work-stealing thread pool.
//
// Each thread owns a contiguous range of the tasks, so that its memory reads run on from one task into
// the next, and steals from the far end of another's range once its own is empty. Nothing waits for a
// thread, only for tasks: one that the system has descheduled holds up at most the task it had begun.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  int threads() const;

  // Calls task(i) for each i below count, and returns when all are done. The caller works too.
  template <class Task>
  void run(int count, const Task& task) {
    dispatch(count, [](const void* context, int i) { (*static_cast<const Task*>(context))(i); }, &task);
  }

  // Has each later `run` tell an observer its count, for profiling. Null ends that.
  void observe(void (*observer)(void* context, int count), void* context);

  // Aligned memory that the tasks of one kernel share. The next call may move it.
  unsigned char* scratch(size_t bytes);
  // More such memory, for a kernel that calls other kernels.
  unsigned char* outer_scratch(size_t bytes);

 private:
  void dispatch(int count, void (*call)(const void*, int), const void* context);

  // Opaque, so that no standard-library code is compiled with one level's instructions and then
  // chosen by the linker for all of them.
  struct State;
  State* state_;
};

}  // namespace tune
