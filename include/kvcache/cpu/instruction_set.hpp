#pragma once

#include <cstdint>
#include <string_view>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace kvcache {

enum class instruction_set : std::uint8_t {
  portable,
  avx2,    ///< With FMA and F16C.
  avx512,  ///< The foundation set is enough. VNNI and BF16 are used if the CPU has them.
  neon,    ///< Every 64-bit Arm has it. Its dot product is used if the CPU has that.
};

[[nodiscard]] constexpr std::string_view name_of(instruction_set set) noexcept {
  if (set == instruction_set::avx512) return "avx512";
  if (set == instruction_set::neon) return "neon";
  return set == instruction_set::avx2 ? "avx2" : "portable";
}

/// Whether this CPU, and this build, can run it.
[[nodiscard]] inline bool is_supported(instruction_set set) noexcept {
#if defined(__x86_64__) && defined(__GNUC__)
  __builtin_cpu_init();
  // Every CPU that has these two has F16C, which clang 14 cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (set == instruction_set::avx2) return has_avx2;
  if (set == instruction_set::avx512) return has_avx2 && __builtin_cpu_supports("avx512f");
#elif defined(__aarch64__) && defined(__GNUC__)
  if (set == instruction_set::neon) return true;
#endif
  return set == instruction_set::portable;
}

[[nodiscard]] inline instruction_set best_instruction_set() noexcept {
  if (is_supported(instruction_set::avx512)) return instruction_set::avx512;
  if (is_supported(instruction_set::neon)) return instruction_set::neon;
  return is_supported(instruction_set::avx2) ? instruction_set::avx2 : instruction_set::portable;
}

namespace detail::cpu {

/// Whether `avx512` has VNNI here, or `neon` its dot product. Call it only for a supported set.
[[nodiscard]] inline bool has_integer_extension([[maybe_unused]] instruction_set set) noexcept {
#if defined(__x86_64__) && defined(__GNUC__)
  return set == instruction_set::avx512 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni");
#elif defined(__ARM_FEATURE_DOTPROD)
  return set == instruction_set::neon;
#elif defined(__aarch64__) && defined(__linux__)
  return set == instruction_set::neon && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

[[nodiscard]] inline bool has_bf16_extension([[maybe_unused]] instruction_set set) noexcept {
#if defined(__x86_64__) && defined(__GNUC__)
  return has_integer_extension(set) && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

}  // namespace detail::cpu
}  // namespace kvcache
