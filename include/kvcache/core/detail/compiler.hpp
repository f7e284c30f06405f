#pragma once

// What compilers spell differently. None of these macros is for use outside the library.

#include <version>

// The first three are attributes, and go in brackets.
#if defined(__GNUC__) || defined(__clang__)
#define KVCACHE_NOINLINE gnu::noinline
#define KVCACHE_ALWAYS_INLINE gnu::always_inline
#define KVCACHE_COLD gnu::cold
/// A hint that MSVC cannot read and does not need.
#define KVCACHE_GNU_ONLY(...) __VA_ARGS__
#else
#define KVCACHE_NOINLINE msvc::noinline
#define KVCACHE_ALWAYS_INLINE msvc::forceinline
#define KVCACHE_COLD
#define KVCACHE_GNU_ONLY(...)
#endif

/// For a function that uses a std::vector, which libc++ 14 cannot do at compile time.
#ifdef __cpp_lib_constexpr_vector
#define KVCACHE_CONSTEXPR constexpr
#else
#define KVCACHE_CONSTEXPR
#endif

// ARM64EC claims to be x86-64, and lacks its vector instructions.
#if (defined(__x86_64__) || defined(_M_X64)) && !defined(_M_ARM64EC)
#define KVCACHE_X86_64
#endif
