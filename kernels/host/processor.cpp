// Which instructions this processor has.
#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include "../common.h"

// The builds of the CPU kernels that it can run, best first.
EXPORT const char* runnable_builds() {
#ifdef __x86_64__
  constexpr u32 BASIC = bit_FMA | bit_F16C | bit_MOVBE | bit_OSXSAVE, AVX2 = bit_AVX2 | bit_BMI | bit_BMI2;
  constexpr u32 AVX512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL;
  constexpr u32 YMM_STATE = 0x06, ZMM_STATE = 0xe6;
  auto has = [](u32 word, u32 flags) { return (word & flags) == flags; };
  u32 a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, BASIC)) return "portable";
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!has(saved, YMM_STATE) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, AVX2)) return "portable";
  bool vnni = has(saved, ZMM_STATE) && has(b, AVX512) && has(c, bit_AVX512VNNI);
  return vnni ? "avx512vnni avx2 portable" : "avx2 portable";
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? "neon portable" : "portable";
#else
  return "neon portable";  // every Apple processor has the dot product
#endif
}
