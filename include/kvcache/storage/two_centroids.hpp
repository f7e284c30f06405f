#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/float16.hpp"
#include "kvcache/storage/key_summary.hpp"

namespace kvcache {
namespace detail {

/// The threads that summarize one run together, and share out its channels. On a GPU they are a warp.
struct one_thread {
  static constexpr int size = 1;
  [[nodiscard]] KVCACHE_HOST_DEVICE static int rank() noexcept { return 0; }
  [[nodiscard]] KVCACHE_HOST_DEVICE static float sum(float value) noexcept { return value; }
  [[nodiscard]] KVCACHE_HOST_DEVICE static float maximum(float value) noexcept { return value; }
};

}  // namespace detail

/// The default `key_summary`. It splits a run into two clusters, and keeps each one's mean in 8 bits, so a key that is
/// unlike its neighbours is not averaged away. A summary is the two means' codes, and in its last bytes a `trailer`.
struct two_centroids {
  struct trailer {
    float steps[2];  ///< A mean is its codes times its step.
    half log_sizes[2];
    /// Times the query's length: by how much the run's best key is expected to beat its cluster's mean.
    float spread;
  };

  [[nodiscard]] KVCACHE_HOST_DEVICE static constexpr int bytes(int key_size) noexcept {
    return detail::round_up(2 * key_size, 16) + int{sizeof(trailer)};
  }

  [[nodiscard]] KVCACHE_HOST_DEVICE static trailer trailer_of(const std::byte* summary, int key_size) noexcept {
    trailer found;
    std::memcpy(static_cast<void*>(&found), summary + bytes(key_size) - sizeof found, sizeof found);
    return found;
  }

  template <class Key, class Team = detail::one_thread>
  KVCACHE_HOST_DEVICE static void summarize(const Key& key, int key_size, std::byte* summary,
                                            Team /*team*/ = {}) noexcept {
    const clusters split = split_run<Team>(key, key_size);
    float largest[2]{};
    float squares[summary_tokens]{};
    for (int channel = Team::rank(); channel < key_size; channel += Team::size) {
      const column values(key, channel);
      const float means[2]{values.dot(split.weights[0]), values.dot(split.weights[1])};
      for (int i = 0; i < 2; ++i) largest[i] = detail::greater(largest[i], ::fabsf(means[i]));
      for (int token = 0; token < summary_tokens; ++token) {
        const float gap = values.of[token] - (split.weights[0][token] != 0 ? means[0] : means[1]);
        squares[token] += gap * gap;
      }
    }
    float variance = 0;
    for (const float square : squares) variance += square / static_cast<float>(summary_tokens * key_size);
    // The best of 16 normal numbers is 1.8 deviations up. But a query points at what it seeks, and not at random.
    constexpr float deviations = 6;
    const trailer last{{Team::maximum(largest[0]) / 127, Team::maximum(largest[1]) / 127},
                       {half(::logf(split.sizes[0])), half(::logf(split.sizes[1]))},
                       deviations * ::sqrtf(Team::sum(variance))};

    for (int channel = Team::rank(); channel < key_size; channel += Team::size) {
      const column values(key, channel);
      for (int i = 0; i < 2; ++i) summary[i * key_size + channel] = encode(values.dot(split.weights[i]), last.steps[i]);
    }
    if (Team::rank() != 0) return;
    const int end = bytes(key_size) - int{sizeof last};
    for (int index = 2 * key_size; index < end; ++index) summary[index] = {};
    std::memcpy(summary + end, &last, sizeof last);
  }

  [[nodiscard]] KVCACHE_HOST_DEVICE static float score(const float* query, int key_size,
                                                       const std::byte* summary) noexcept {
    float logits[2]{};
    float square = 0;
    for (int channel = 0; channel < key_size; ++channel) {
      square += query[channel] * query[channel];
      for (int i = 0; i < 2; ++i)
        logits[i] += query[channel] * static_cast<float>(static_cast<std::int8_t>(summary[i * key_size + channel]));
    }
    return score_from(logits, ::sqrtf(square), trailer_of(summary, key_size));
  }

  /// `score`, from the query's products with the two means' codes, and its length.
  [[nodiscard]] KVCACHE_HOST_DEVICE static float score_from(const float (&products)[2], float query_length,
                                                            const trailer& last) noexcept {
    float logits[2];
    for (int i = 0; i < 2; ++i) logits[i] = products[i] * last.steps[i] + static_cast<float>(last.log_sizes[i]);
    return detail::greater(logits[0], logits[1]) + ::logf(1 + ::expf(-::fabsf(logits[0] - logits[1]))) +
           last.spread * query_length;
  }

 private:
  using per_token = float[summary_tokens];

  /// One channel of the run's keys.
  struct column {
    per_token of;

    template <class Key>
    KVCACHE_HOST_DEVICE column(const Key& key, int channel) noexcept {
      for (int token = 0; token < summary_tokens; ++token) of[token] = key(token, channel);
    }

    /// Sums in a tree, which compilers vectorize.
    [[nodiscard]] KVCACHE_HOST_DEVICE float dot(const per_token& weights) const noexcept {
      float sums[4];
      for (int i = 0; i < 4; ++i) {
        sums[i] = (of[i] * weights[i] + of[i + 4] * weights[i + 4]) +
                  (of[i + 8] * weights[i + 8] + of[i + 12] * weights[i + 12]);
      }
      return (sums[0] + sums[2]) + (sums[1] + sums[3]);
    }
  };

  struct clusters {
    float sizes[2];
    per_token weights[2];  ///< 1 ÷ the cluster's size for each of its keys, and 0 for the others.
  };

  /// How much a channel counts in a distance: less, the more that neighbouring keys are correlated in it. RoPE makes
  /// some channels vary smoothly along a run, and those would split it by position instead of by content.
  [[nodiscard]] KVCACHE_HOST_DEVICE static float weight_of(column values, float mean) noexcept {
    constexpr float smooth = 0.7F;  // from this correlation on, a channel has the least weight
    constexpr float least = 1e-3F;
    for (float& value : values.of) value -= mean;
    per_token next{};
    for (int token = 1; token < summary_tokens; ++token) next[token - 1] = values.of[token];
    const float covariance = values.dot(next);
    if (!(covariance > 0)) return 1;
    return detail::greater(least, 1 - covariance / (smooth * values.dot(values.of)));
  }

  /// Fills `distances` with each key's squared distance from key `origin`, or from the mean if that is negative.
  /// Returns the farthest key.
  template <class Team, class Key>
  KVCACHE_HOST_DEVICE static int measure(const Key& key, int key_size, int origin, per_token& distances) noexcept {
    per_token even;
    for (int token = 0; token < summary_tokens; ++token) {
      even[token] = 1.0F / summary_tokens;
      distances[token] = 0;
    }
    for (int channel = Team::rank(); channel < key_size; channel += Team::size) {
      const column values(key, channel);
      const float mean = values.dot(even);
      const float centre = origin < 0 ? mean : key(origin, channel);
      const float weight = weight_of(values, mean);
      for (int token = 0; token < summary_tokens; ++token)
        distances[token] += weight * (values.of[token] - centre) * (values.of[token] - centre);
    }
    for (float& distance : distances) distance = Team::sum(distance);
    int farthest = 0;
    for (int token = 1; token < summary_tokens; ++token) {
      if (distances[token] > distances[farthest]) farthest = token;
    }
    return farthest;
  }

  /// One seed is the key farthest from the mean, and the other is the farthest from that. Each key joins the nearer.
  template <class Team, class Key>
  [[nodiscard]] KVCACHE_HOST_DEVICE static clusters split_run(const Key& key, int key_size) noexcept {
    per_token distances[2];
    int seed = -1;
    for (int pass = 0; pass < 3; ++pass) seed = measure<Team>(key, key_size, seed, distances[pass / 2]);
    clusters split{};
    int sides[summary_tokens];
    for (int token = 0; token < summary_tokens; ++token) {
      sides[token] = distances[1][token] < distances[0][token] ? 1 : 0;
      split.sizes[1] += static_cast<float>(sides[token]);
    }
    if (split.sizes[1] == 0) {  // the keys are equal
      sides[0] = 1;
      split.sizes[1] = 1;
    }
    split.sizes[0] = summary_tokens - split.sizes[1];
    for (int token = 0; token < summary_tokens; ++token) {
      for (int i = 0; i < 2; ++i) split.weights[i][token] = sides[token] == i ? 1 / split.sizes[i] : 0;
    }
    return split;
  }

  /// NaN, which a step of 0 gives too, gets a code like any other.
  [[nodiscard]] KVCACHE_HOST_DEVICE static std::byte encode(float value, float step) noexcept {
    const float code = detail::lesser(127.0F, detail::greater(-127.0F, value / step));
    return static_cast<std::byte>(static_cast<int>(code + 128.5F) - 128);
  }
};
static_assert(key_summary<two_centroids>);

}  // namespace kvcache
