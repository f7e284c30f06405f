#pragma once

#include <cstdint>
#include <string_view>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "kvcache/cpu/detail/x86_features.hpp"

namespace kvcache {

enum class instruction_set : std::uint8_t {
  portable,
  avx2,    ///< With FMA and F16C.
  avx512,  ///< The foundation set is enough. VNNI and BF16 are used if the CPU has them.
  neon,    ///< On every 64-bit Arm CPU. The dot-product extension is used if the CPU has it.
};

[[nodiscard]] constexpr std::string_view name_of(instruction_set set) noexcept {
  if (set == instruction_set::avx512) return "avx512";
  if (set == instruction_set::neon) return "neon";
  return set == instruction_set::avx2 ? "avx2" : "portable";
}

/// Whether this CPU, and this build, can run the instruction set.
[[nodiscard]] inline bool is_supported(instruction_set set) noexcept {
  if (set == instruction_set::avx2) return detail::cpu::x86().avx2;
  if (set == instruction_set::avx512) return detail::cpu::x86().avx512;
#if defined(__aarch64__)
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
[[nodiscard]] inline bool has_integer_extension(instruction_set set) noexcept {
#if defined(__ARM_FEATURE_DOTPROD)
  return set == instruction_set::neon;
#elif defined(__aarch64__) && defined(__linux__)
  return set == instruction_set::neon && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return set == instruction_set::avx512 && x86().avx512_vnni;
#endif
}

[[nodiscard]] inline bool has_bf16_extension(instruction_set set) noexcept {
  return set == instruction_set::avx512 && x86().avx512_bf16;
}

}  // namespace detail::cpu
}  // namespace kvcache
