#include "levels.h"

namespace tune {
namespace levels {
extern const Level portable, emulated, avx2, avx512, avx512_bf16;
}

std::vector<const Level*> runnable_levels() {
  std::vector<const Level*> found;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C, which not every compiler can ask for by name.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512vnni");
  if (avx512 && __builtin_cpu_supports("avx512bf16")) found.push_back(&levels::avx512_bf16);
  if (avx512) found.push_back(&levels::avx512);
  if (avx2) found.push_back(&levels::avx2);
#endif
  found.push_back(&levels::portable);
  found.push_back(&levels::emulated);
  return found;
}

}  // namespace tune
