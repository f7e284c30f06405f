#pragma once

#include "kvcache/core/detail/compiler.hpp"

#if defined(KVCACHE_X86_64) && !defined(__GNUC__) && !defined(__clang__)
#include <intrin.h>
#endif

namespace kvcache::detail::cpu {

/// The extensions that both the CPU and the operating system support. Each implies the ones before it.
struct x86_features {
  bool avx2 = false;  ///< With FMA and F16C.
  bool avx512 = false;
  bool avx512_vnni = false;  ///< With BW.
  bool avx512_bf16 = false;

  bool is_intel = false;  ///< Not an extension: it only tunes prefetching.
};

#ifdef KVCACHE_X86_64

struct cpuid_answer {
  int eax, ebx, ecx, edx;
};

// `__builtin_cpu_supports` would need a runtime library that neither MSVC nor clang-cl links.
#if defined(__GNUC__) || defined(__clang__)
[[nodiscard]] inline cpuid_answer cpuid(int leaf, int subleaf) noexcept {
  cpuid_answer found{};
  __asm__("cpuid" : "=a"(found.eax), "=b"(found.ebx), "=c"(found.ecx), "=d"(found.edx) : "a"(leaf), "c"(subleaf));
  return found;
}
[[nodiscard]] inline int saved_registers() noexcept {
  int low = 0;
  __asm__ volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}
#else
[[nodiscard]] inline cpuid_answer cpuid(int leaf, int subleaf) noexcept {
  int found[4]{};
  __cpuidex(found, leaf, subleaf);
  return {found[0], found[1], found[2], found[3]};
}
[[nodiscard]] inline int saved_registers() noexcept { return static_cast<int>(_xgetbv(0)); }
#endif

[[nodiscard]] inline x86_features find_x86_features() noexcept {
  const auto has = [](int word, auto... bits) { return (((word >> bits & 1) != 0) && ...); };
  // FMA, OSXSAVE, AVX and F16C.
  if (cpuid(0, 0).eax < 7 || !has(cpuid(1, 0).ecx, 12, 27, 28, 29)) return {};
  const cpuid_answer extended = cpuid(7, 0);
  x86_features found;
  found.avx2 = has(saved_registers(), 1, 2) && has(extended.ebx, 5);
  found.avx512 = found.avx2 && has(saved_registers(), 5, 6, 7) && has(extended.ebx, 16);
  found.avx512_vnni = found.avx512 && has(extended.ebx, 30) && has(extended.ecx, 11);
  found.avx512_bf16 = found.avx512_vnni && extended.eax >= 1 && has(cpuid(7, 1).eax, 5);
  found.is_intel = cpuid(0, 0).ebx == 0x756E6547;  // the "Genu" of "GenuineIntel"
  return found;
}

[[nodiscard]] inline x86_features x86() noexcept {
  static const x86_features features = find_x86_features();
  return features;
}

#else

[[nodiscard]] constexpr x86_features x86() noexcept { return {}; }

#endif

}  // namespace kvcache::detail::cpu
