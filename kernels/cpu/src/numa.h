// The placement of memory on a machine with several NUMA nodes.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __linux__
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace tune {

// Deals the pages of some untouched memory round the nodes whose bits are set. Returns false if the system refuses, or
// if the process has a policy already, as under numactl.
inline bool interleave([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes, [[maybe_unused]] uint64_t nodes) {
#ifdef __linux__
  int policy = 0;
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0ul, nullptr, 0ul) != 0 || policy != MPOL_DEFAULT) return false;
  return syscall(SYS_mbind, memory, bytes, long{MPOL_INTERLEAVE}, &nodes, 8 * sizeof nodes + 1, 0ul) == 0;
#else
  return false;
#endif
}

}  // namespace tune
