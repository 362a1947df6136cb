// Which code this processor can run.
#pragma once

#include <stdlib.h>

#include <string_view>
#include <vector>

#include "latebind/program/core.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace lb::package {

#ifdef __x86_64__
constexpr char kArchitecture[] = "x86_64";

// The levels of the x86-64 psABI, lowest first. The kernel must also save a level's registers.
inline std::vector<std::string_view> supported_levels() {
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned basic = 0, structured = 0, extended = 0, saved = 0, a, b, c, d;
  __get_cpuid(1, &a, &b, &basic, &d);
  __get_cpuid_count(7, 0, &a, &structured, &c, &d);
  __get_cpuid(0x80000001, &a, &b, &extended, &d);
  if (has(basic, bit_OSXSAVE)) asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));

  constexpr unsigned kYmmState = 0x06, kZmmState = 0xE6;
  const bool v2 = has(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B) &&
                  has(extended, bit_LAHF_LM);
  const bool v3 = v2 && has(saved, kYmmState) && has(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) &&
                  has(structured, bit_AVX2 | bit_BMI | bit_BMI2) && has(extended, bit_LZCNT);
  const bool v4 = v3 && has(saved, kZmmState) &&
                  has(structured, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL);
  std::vector<std::string_view> levels{"x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4"};
  levels.resize(1 + v2 + v3 + v4);
  return levels;
}
#elif defined(__aarch64__)
constexpr char kArchitecture[] = "aarch64";

inline std::vector<std::string_view> supported_levels() { return {"armv8-a"}; }
#else
#error "latebind packages run on x86-64 and aarch64"
#endif

// Best first. LATEBIND_CPU_LEVEL can lower the best level, but never raise it.
inline std::vector<std::string_view> usable_levels() {
  const char* highest = getenv("LATEBIND_CPU_LEVEL");
  std::vector<std::string_view> usable;
  for (const std::string_view level : supported_levels()) {
    usable.insert(usable.begin(), level);
    if (highest && level == highest) break;
  }
  return usable;
}

}  // namespace lb::package
