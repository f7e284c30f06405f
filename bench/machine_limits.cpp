#include "machine_limits.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace bench {
namespace {

#if defined(__AVX512F__)
constexpr std::size_t vector_bytes = 64;
#elif defined(__AVX__)
constexpr std::size_t vector_bytes = 32;
#else
constexpr std::size_t vector_bytes = 16;
#endif
using floats [[gnu::vector_size(vector_bytes)]] = float;
using words [[gnu::vector_size(vector_bytes)]] = std::uint32_t;

/// The compiler must take `value` as read, and as changed.
template <class Vector>
void escape(Vector& value) {
  asm volatile("" : "+m"(value));
}

constexpr std::size_t line_bytes = 64;
constexpr std::size_t buffer_bytes = std::size_t{512} << 20U;

/// Reads `Streams` equal parts side by side, prefetching `Ahead` bytes in front of each if not 0, into
/// the first-level cache or, with a `Locality` of 1, an outer one.
template <std::size_t Streams, std::size_t Ahead, int Locality = 3>
void read(const std::byte* data, std::size_t bytes) {
  // An odd number of lines, so that the streams do not compete for the same cache sets.
  const std::size_t part = (((bytes - Ahead) / Streams / line_bytes - 1) | 1U) * line_bytes;
  words sum{};
  for (std::size_t offset = 0; offset < part; offset += line_bytes) {
#pragma GCC unroll 16
    for (std::size_t stream = 0; stream < Streams; ++stream) {
      const std::byte* line = data + stream * part + offset;
      if constexpr (Ahead != 0) __builtin_prefetch(line + Ahead, 0, Locality);
#pragma GCC unroll 4
      for (std::size_t at = 0; at < line_bytes; at += vector_bytes) {
        words loaded;
        std::memcpy(&loaded, line + at, sizeof loaded);
        sum ^= loaded;
      }
    }
  }
  words result = sum;
  escape(result);
}

constexpr int chains = 12;  // covers two units of any latency up to 6
constexpr int rounds = 2'000'000;

void multiply_add() {
  floats sums[chains];
  floats factor = floats{} + 0.999F;
  escape(factor);
  const floats step = factor;
  for (int chain = 0; chain < chains; ++chain) sums[chain] = step * static_cast<float>(chain);
  for (int round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (floats& sum : sums) sum = sum * step + step;
  }
  floats total{};
#pragma GCC unroll 12
  for (const floats& sum : sums) total += sum;
  escape(total);
}

}  // namespace

machine_limits::machine_limits(const kvcache::cpu_context& context) : context_(&context), buffer_(buffer_bytes) {
  std::memset(buffer_.data(), 1, buffer_.size());
}

double machine_limits::bytes_per_second() const {
  const std::size_t share = buffer_bytes / static_cast<std::size_t>(context_->threads()) / line_bytes * line_bytes;
  double best = 0;
  for (const auto pattern : {read<1, 0>, read<2, 2048>, read<4, 0>, read<4, 4096, 1>, read<8, 512>, read<8, 2048, 1>}) {
    const double seconds = seconds_of([&] {
      context_->parallel_for(context_->threads(), [&](int thread) {
        pattern(buffer_.data() + static_cast<std::size_t>(thread) * share, share);
      });
    });
    best = std::max(best, static_cast<double>(share) * context_->threads() / seconds);
  }
  return best;
}

double machine_limits::flops_per_second() const {
  const double seconds =
      seconds_of([&] { context_->parallel_for(context_->threads(), [](int /*thread*/) { multiply_add(); }); });
  constexpr std::size_t lanes = vector_bytes / sizeof(float);
  return 2.0 * lanes * chains * rounds * context_->threads() / seconds;
}

}  // namespace bench
