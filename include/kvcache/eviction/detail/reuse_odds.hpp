#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"

namespace kvcache::detail {

/// Learns how the chance that an idle block is wanted again depends on its kind and its age, from blocks whose
/// wait has ended and from those that are still waiting. Time is in *epochs*.
///
/// A kind is one level of each of three traits. Most kinds are rare, so each starts from what all blocks do at its
/// age, times a factor for each of its levels, and departs from that only as its own evidence grows. The last level of
/// the first trait is for blocks so unlike the others that they must not shape what is expected of those.
class reuse_odds {
 public:
  static constexpr std::size_t traits = 3;
  static constexpr std::size_t levels = 6;
  static constexpr std::size_t kinds = levels * levels * levels;
  /// An older block is given up on.
  static constexpr std::uint32_t horizon = 256;

  reuse_odds() : kinds_(kinds), worths_(kinds * (spans + 1)) { refit(); }

  /// The hits to expect for each epoch that the block is held, if it is held for as long as is best.
  [[nodiscard]] float worth(std::size_t kind, float age) const noexcept {
    const auto whole = static_cast<std::uint32_t>(age);
    const float younger = worths_[kind * (spans + 1) + span_of(whole)];
    return younger + (age - static_cast<float>(whole)) * (worths_[kind * (spans + 1) + span_of(whole + 1)] - younger);
  }

  void start_waiting(std::size_t kind, float weight) noexcept {
    kinds_[kind].waiting[epoch_ % horizon] += weight;
    kinds_[kind].is_seen = true;
  }

  void came_back(std::size_t kind, std::uint32_t age, float weight) noexcept {
    if (age >= horizon) return;
    kinds_[kind].waiting[(epoch_ - age) % horizon] -= weight;
    kinds_[kind].hits[span_of(age)] += weight;
    kinds_[kind].trials[span_of(age)] += weight;
  }

  void end_epoch() noexcept {
    for (kind_record& kind : kinds_) {
      if (!kind.is_seen) continue;
      for (std::uint32_t age = 0; age < horizon; ++age)
        kind.trials[span_of(age)] += greater(0.0F, kind.waiting[(epoch_ - age) % horizon]);
      kind.waiting[(epoch_ + 1) % horizon] = 0;
      for (std::size_t span = 0; span < spans; ++span) {
        kind.hits[span] = faded(kind.hits[span]);
        kind.trials[span] = faded(kind.trials[span]);
      }
    }
    ++epoch_;
    refit();
  }

 private:
  /// Ages are pooled in spans that start at 0, 1, ... 8, 10, 12, 14, 16, 20 and so on.
  static constexpr std::size_t spans = 28;
  using by_span = std::array<float, spans>;
  /// The hits, in whole requests, that weigh as much as what was expected of a level or a kind.
  static constexpr float doubt = 16;

  struct kind_record {
    std::array<float, horizon> waiting{};  // [epoch of release]
    by_span hits{};
    by_span trials{};  // a block's epochs
    float all_hits = 0;
    float expected_hits = 0;  // had it been like all blocks
    bool is_seen = false;
  };

  [[nodiscard]] static std::size_t span_of(std::uint32_t age) noexcept {
    static constexpr auto table = [] {
      std::array<std::uint8_t, horizon + 1> span{};
      for (std::uint32_t at = 0; at <= horizon; ++at) {
        const auto shift = static_cast<std::uint32_t>(std::bit_width(at / 8));
        span[at] = static_cast<std::uint8_t>(4 * shift + (at >> shift));
      }
      return span;
    }();
    return table[lesser(age, horizon)];
  }

  /// Evidence halves in 88 epochs, which is how a changed workload is followed.
  [[nodiscard]] static float faded(float count) noexcept { return count > 1e-9F ? count * (1 - 1.0F / 128) : 0; }

  [[nodiscard]] static std::size_t level_of(std::size_t kind, std::size_t trait) noexcept {
    for (; trait > 0; --trait) kind /= levels;
    return kind % levels;
  }

  [[nodiscard]] static bool stands_apart(std::size_t kind) noexcept { return level_of(kind, 0) == levels - 1; }

  /// With no evidence the chance falls with age, which is LRU.
  [[nodiscard]] by_span common_chances() const noexcept {
    by_span hits{};
    by_span trials{};
    for (std::size_t index = 0; index < kinds; ++index) {
      const kind_record& kind = kinds_[index];
      for (std::size_t span = 0; span < spans && kind.is_seen && !stands_apart(index); ++span) {
        hits[span] += kind.hits[span];
        trials[span] += kind.trials[span];
      }
    }
    by_span chances{};
    float guess = 0.1F;
    for (std::size_t span = 0; span < spans; ++span) {
      chances[span] = (hits[span] + 1) / (trials[span] + 1 / guess);
      guess = greater(1e-9F, chances[span] / 2);
    }
    return chances;
  }

  void refit() noexcept {
    const by_span common = common_chances();
    for (kind_record& kind : kinds_) {
      kind.all_hits = kind.expected_hits = 0;
      for (std::size_t span = 0; span < spans && kind.is_seen; ++span) {
        kind.all_hits += kind.hits[span];
        kind.expected_hits += kind.trials[span] * common[span];
      }
    }

    std::array<float, kinds> factors{};
    factors.fill(1);
    for (std::size_t trait = 0; trait < traits; ++trait) {
      std::array<float, levels> found{};
      std::array<float, levels> expected{};
      for (std::size_t kind = 0; kind < kinds; ++kind) {
        if (trait > 0 && stands_apart(kind)) continue;
        found[level_of(kind, trait)] += kinds_[kind].all_hits;
        expected[level_of(kind, trait)] += kinds_[kind].expected_hits * factors[kind];
      }
      for (std::size_t kind = 0; kind < kinds; ++kind)
        factors[kind] *= (found[level_of(kind, trait)] + doubt) / (expected[level_of(kind, trait)] + doubt);
    }

    for (std::size_t index = 0; index < kinds; ++index) {
      const kind_record& kind = kinds_[index];
      const float factor = factors[index] * (kind.all_hits + doubt) / (kind.expected_hits * factors[index] + doubt);
      by_span chances{};
      for (std::size_t span = 0; span < spans; ++span)
        chances[span] =
            lesser(0.99F, (kind.hits[span] + doubt) / (kind.trials[span] + doubt / (common[span] * factor)));
      fill_worths(chances, &worths_[index * (spans + 1)]);
    }
  }

  /// From the oldest span back: a block is worth holding through the next span too, if that raises its rate.
  static void fill_worths(const by_span& chances, float* worths) noexcept {
    struct stretch {
      float hits;
      float time;
      float survival;
    };
    std::array<stretch, spans> later{};
    std::size_t count = 0;
    for (std::size_t span = spans; span-- > 0;) {
      stretch held{chances[span], span == 0 ? 0.5F : 1, 1 - chances[span]};  // released in mid-epoch
      const auto join = [&](stretch next) {
        held = {held.hits + held.survival * next.hits, held.time + held.survival * next.time,
                greater(1e-9F, held.survival * next.survival)};
      };
      for (std::size_t doubling = 1; doubling < span / 4; ++doubling) join(held);
      while (count > 0 && later[count - 1].hits * held.time > held.hits * later[count - 1].time) join(later[--count]);
      later[count++] = held;
      worths[span] = held.hits / held.time;
    }
  }

  std::vector<kind_record> kinds_;
  std::vector<float> worths_;  // [kind][span], and 0 past the horizon
  std::uint32_t epoch_ = 0;
};

}  // namespace kvcache::detail
