#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/core/error.hpp"

namespace kvcache {

/// Which two channels form a pair that is rotated together.
enum class rope_pairs : std::uint8_t {
  halves,    ///< i and i + size / 2, as in Hugging Face's Llama.
  adjacent,  ///< 2i and 2i + 1, as in GPT-J and ggml's Llama.
};

/// Rotary position embedding with angles in double precision. In float, the angles of a sequence
/// that streams for millions of tokens are wrong enough to change its attention.
class rope {
 public:
  /// Rotates the first `size` channels of a head. Pair i has the frequency base^(−2i / size), in radians per position.
  explicit rope(int size, double base = 10'000, rope_pairs pairs = rope_pairs::halves) : pairs_(pairs) {
    detail::require(size > 0 && size % 2 == 0, "the rotary size (", size, ") must be positive and even");
    detail::require(base > 0, "the rotary base must be positive");
    for (int pair = 0; pair < size / 2; ++pair) frequencies_.push_back(std::pow(base, -2.0 * pair / size));
  }

  /// Takes each pair's frequency in radians per position, for variants that scale the frequencies.
  explicit rope(std::vector<double> frequencies, rope_pairs pairs = rope_pairs::halves)
      : frequencies_(std::move(frequencies)), pairs_(pairs) {}

  [[nodiscard]] std::span<const double> frequencies() const noexcept { return frequencies_; }

  /// Rotates one token's `heads`, laid out as [head][head_size], in place.
  void apply(std::span<float> heads, int head_size, std::int64_t position) const {
    const std::size_t count = frequencies_.size();
    const auto width = static_cast<std::size_t>(head_size);
    detail::require(head_size > 0 && 2 * count <= width, "head_size (", head_size,
                    ") must be at least the rotary size (", 2 * count, ")");
    detail::require(heads.size() % width == 0, "the number of values (", heads.size(),
                    ") must be a multiple of head_size (", head_size, ")");

    const bool halves = pairs_ == rope_pairs::halves;
    for (std::size_t pair = 0; pair < count; ++pair) {
      const double angle = static_cast<double>(position) * frequencies_[pair];
      const auto cosine = static_cast<float>(std::cos(angle));
      const auto sine = static_cast<float>(std::sin(angle));
      for (std::size_t head = 0; head < heads.size(); head += width) {
        float& x = heads[head + (halves ? pair : 2 * pair)];
        float& y = heads[head + (halves ? pair + count : 2 * pair + 1)];
        const float rotated = x * cosine - y * sine;
        y = y * cosine + x * sine;
        x = rotated;
      }
    }
  }

 private:
  std::vector<double> frequencies_;
  rope_pairs pairs_;
};

}  // namespace kvcache
