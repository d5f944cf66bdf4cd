// Measures what the machine can do at best, with none of the engine's code: bytes a second read from
// memory, and operations a second of each multiply-add instruction. Prints JSON. Usage: roofline THREADS
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#define IN_REGISTER "+v"
#else
#define IN_REGISTER "+w"
#endif

#if defined(__AVX512BW__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Vec __attribute__((vector_size(kBytes)));
typedef int32_t Ints __attribute__((vector_size(kBytes)));

int threads;

template <class Work>
double best_seconds(const Work& work) {
  double best = 1e9;
  for (int round = 0; round < 5; ++round) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    for (int i = 0; i < threads; ++i) pool.emplace_back(work, i);
    for (std::thread& thread : pool) thread.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

// Each thread reads its share as several streams. Processors differ in how many they like, and in
// whether prefetching helps.
template <int Streams>
double bandwidth(const char* memory, size_t bytes, size_t ahead) {
  const size_t length = bytes / threads / Streams / 4096 * 4096 - 8192 - 64 * 17;
  return length * Streams * threads / best_seconds([&](int thread) {
    Ints sum{};
    for (size_t at = 0; at < length; at += 64)
      for (int stream = 0; stream < Streams; ++stream) {
        const char* line = memory + (thread * Streams + stream) * length + at;
        if (ahead) __builtin_prefetch(line + ahead, 0, 3);
        for (int i = 0; i < 64; i += kBytes) sum ^= *reinterpret_cast<const Ints*>(line + i);
      }
    asm volatile("" : IN_REGISTER(sum));
  });
}

template <class Sum, class Instruction>
double peak(int products_per_lane, const Instruction& instruction) {
  constexpr int kChains = kBytes == 64 ? 20 : 12, kSteps = 10'000'000;
  return 2.0 * products_per_lane * (kBytes / 4) * kChains * kSteps * threads / best_seconds([&](int) {
    Sum sums[kChains] = {}, a = Sum{} + 1, b = Sum{} + 1;
    for (int step = 0; step < kSteps; ++step)
      _Pragma("GCC unroll 20") for (Sum& sum : sums) {
        asm volatile("" : IN_REGISTER(a), IN_REGISTER(b));
        sum = instruction(a, b, sum);
        asm volatile("" : IN_REGISTER(sum));
      }
  });
}

#if defined(__AMX_BF16__) && defined(__linux__)
// Its 8-bit product takes as long as this 16-bit one, and does twice the work.
double amx_peak() {
  if (syscall(SYS_arch_prctl, 0x1023, 18)) return 0;
  constexpr int kSteps = 3'000'000;
  return 2.0 * 4 * 16 * 16 * 32 * kSteps * threads / best_seconds([](int) {
    alignas(64) uint8_t shape[64] = {1};
    for (int i = 0; i < 8; ++i) shape[16 + 2 * i] = 64, shape[48 + i] = 16;
    asm volatile("ldtilecfg %0" ::"m"(shape));
    for (int step = 0; step < kSteps; ++step) {
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 4, 7);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
  });
}
#endif

int main(int, char** arguments) {
  threads = std::atoi(arguments[1]);
  const size_t bytes = size_t{2} << 30;
  char* memory = static_cast<char*>(std::aligned_alloc(2 << 20, bytes));
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, bytes);
  double best = 0;
  for (size_t ahead : {0, 1024, 4096})
    best = std::max({best, bandwidth<1>(memory, bytes, ahead), bandwidth<8>(memory, bytes, ahead), bandwidth<16>(memory, bytes, ahead)});
  std::printf("{\"bandwidth\": %g, \"float\": %g", best, peak<Vec>(1, [](Vec a, Vec b, Vec sum) { return a * b + sum; }));
#if defined(__AVX512VNNI__) && defined(__AVX512BF16__)
  std::printf(", \"bfloat16\": %g",
              peak<Vec>(2, [](Vec a, Vec b, Vec sum) { return Vec(_mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b))); }));
#endif
#if defined(__AVX512VNNI__)
  std::printf(", \"int8\": %g", peak<Ints>(4, [](Ints a, Ints b, Ints sum) {
                asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
                return sum;
              }));
#elif defined(__AVX512BW__)
  std::printf(", \"int8\": %g", peak<Ints>(4, [](Ints a, Ints b, Ints sum) {
                return sum + Ints(_mm512_madd_epi16(_mm512_maddubs_epi16(__m512i(a), __m512i(b)), _mm512_set1_epi16(1)));
              }));
#elif defined(__AVX2__)
  std::printf(", \"int8\": %g", peak<Ints>(4, [](Ints a, Ints b, Ints sum) {
                return sum + Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(a), __m256i(b)), _mm256_set1_epi16(1)));
              }));
#endif
#if defined(__AMX_BF16__) && defined(__linux__)
  std::printf(", \"amx\": %g", amx_peak());
#endif
  std::puts("}");
}
