#include "levels.h"

#if defined(TUNE_BUILDS_AMX)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(TUNE_BUILDS_DOTPROD)
#include <sys/auxv.h>
#endif

namespace tune {
namespace levels {
extern const Level portable, emulated, avx2, avx512bw, avx512, avx512_bf16, amx, dotprod;
}

#if defined(TUNE_BUILDS_AMX)
// Linux lets a process use the registers only after it has asked.
static bool may_use_amx() {
  constexpr unsigned kBFloat16TileAndInt8 = 1u << 22 | 1u << 24 | 1u << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBFloat16TileAndInt8) == kBFloat16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<const Level*> runnable_levels() {
  std::vector<const Level*> found;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C, which not every compiler can ask for by name.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512bw = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool avx512 = avx512bw && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = avx512 && __builtin_cpu_supports("avx512bf16");
#if defined(TUNE_BUILDS_AMX)
  if (bf16 && may_use_amx()) found.push_back(&levels::amx);
#endif
  if (bf16) found.push_back(&levels::avx512_bf16);
  if (avx512) found.push_back(&levels::avx512);
  if (avx512bw) found.push_back(&levels::avx512bw);
  if (avx2) found.push_back(&levels::avx2);
#elif defined(TUNE_BUILDS_DOTPROD)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&levels::dotprod);
#endif
  found.push_back(&levels::portable);
  found.push_back(&levels::emulated);
  return found;
}

}  // namespace tune
