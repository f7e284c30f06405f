#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"

namespace kvcache::detail {

/// Estimates the chance that an idle block is reused, as a function of the block's kind and of how long it has been
/// idle. This is a hazard rate, learned both from blocks that were reused and from blocks that are still idle. Time is
/// counted in *epochs*, which the caller ends with `end_epoch`.
///
/// A *kind* combines one level of each of three traits. Most kinds are rare, so each kind's estimate starts from a
/// prior: the baseline rate of all blocks at that age, times a factor for each of the kind's levels. The estimate moves
/// away from the prior as the kind's own observations grow. The last level of the first trait marks atypical blocks,
/// which are left out of the baseline and of the other traits' factors.
class reuse_odds {
 public:
  static constexpr std::size_t traits = 3;
  static constexpr std::size_t levels = 6;
  static constexpr std::size_t kinds = levels * levels * levels;
  /// A block that has been idle for this many epochs is not expected to be reused.
  static constexpr std::uint32_t horizon = 256;

  reuse_odds() : kinds_(kinds), worths_(kinds * (buckets + 1)) { refit(); }

  /// The expected hits per epoch of caching a block of this kind and age, if it is kept for the time that maximizes
  /// that rate.
  [[nodiscard]] float worth(std::size_t kind, float age) const noexcept {
    const auto whole = static_cast<std::uint32_t>(age);
    const float younger = worths_[kind * (buckets + 1) + bucket_of(whole)];
    return younger +
           (age - static_cast<float>(whole)) * (worths_[kind * (buckets + 1) + bucket_of(whole + 1)] - younger);
  }

  void start_waiting(std::size_t kind, float weight) noexcept {
    kinds_[kind].waiting[epoch_ % horizon] += weight;
    kinds_[kind].is_seen = true;
  }

  void came_back(std::size_t kind, std::uint32_t age, float weight) noexcept {
    if (age >= horizon) return;
    kinds_[kind].waiting[(epoch_ - age) % horizon] -= weight;
    kinds_[kind].hits[bucket_of(age)] += weight;
    kinds_[kind].trials[bucket_of(age)] += weight;
  }

  void end_epoch() noexcept {
    for (kind_record& kind : kinds_) {
      if (!kind.is_seen) continue;
      for (std::uint32_t age = 0; age < horizon; ++age)
        kind.trials[bucket_of(age)] += greater(0.0F, kind.waiting[(epoch_ - age) % horizon]);
      kind.waiting[(epoch_ + 1) % horizon] = 0;
      for (std::size_t bucket = 0; bucket < buckets; ++bucket) {
        kind.hits[bucket] = decayed(kind.hits[bucket]);
        kind.trials[bucket] = decayed(kind.trials[bucket]);
      }
    }
    ++epoch_;
    refit();
  }

 private:
  /// Ages are grouped into buckets that start at 0, 1, ... 8, 10, 12, 14, 16, 20 and so on.
  static constexpr std::size_t buckets = 28;
  using by_bucket = std::array<float, buckets>;
  /// The strength of the prior: after this many observed hits, a level's or a kind's own data weighs as much as the
  /// prior. All the blocks of one request count as about one hit.
  static constexpr float prior_hits = 16;

  struct kind_record {
    std::array<float, horizon> waiting{};  // [epoch of release]: the weight of the blocks that are still idle
    by_bucket hits{};
    by_bucket trials{};  // the epochs that blocks spent idle at each age
    float all_hits = 0;
    float expected_hits = 0;  // the hits that the baseline rate predicts for this kind
    bool is_seen = false;
  };

  [[nodiscard]] static std::size_t bucket_of(std::uint32_t age) noexcept {
    static constexpr auto table = [] {
      std::array<std::uint8_t, horizon + 1> bucket{};
      for (std::uint32_t at = 0; at <= horizon; ++at) {
        const auto shift = static_cast<std::uint32_t>(std::bit_width(at / 8));
        bucket[at] = static_cast<std::uint8_t>(4 * shift + (at >> shift));
      }
      return bucket;
    }();
    return table[lesser(age, horizon)];
  }

  /// Applied once an epoch, this halves a count in 88 epochs, so that the estimates follow a changing workload.
  [[nodiscard]] static float decayed(float count) noexcept { return count > 1e-9F ? count * (1 - 1.0F / 128) : 0; }

  [[nodiscard]] static std::size_t level_of(std::size_t kind, std::size_t trait) noexcept {
    for (; trait > 0; --trait) kind /= levels;
    return kind % levels;
  }

  [[nodiscard]] static bool is_atypical(std::size_t kind) noexcept { return level_of(kind, 0) == levels - 1; }

  /// The chance of reuse per epoch at each age, over all typical kinds. Without data it falls with age, so the policy
  /// starts out as LRU.
  [[nodiscard]] by_bucket baseline_chances() const noexcept {
    by_bucket hits{};
    by_bucket trials{};
    for (std::size_t index = 0; index < kinds; ++index) {
      const kind_record& kind = kinds_[index];
      for (std::size_t bucket = 0; bucket < buckets && kind.is_seen && !is_atypical(index); ++bucket) {
        hits[bucket] += kind.hits[bucket];
        trials[bucket] += kind.trials[bucket];
      }
    }
    by_bucket chances{};
    float guess = 0.1F;
    for (std::size_t bucket = 0; bucket < buckets; ++bucket) {
      chances[bucket] = (hits[bucket] + 1) / (trials[bucket] + 1 / guess);
      guess = greater(1e-9F, chances[bucket] / 2);
    }
    return chances;
  }

  void refit() noexcept {
    const by_bucket baseline = baseline_chances();
    for (kind_record& kind : kinds_) {
      kind.all_hits = kind.expected_hits = 0;
      for (std::size_t bucket = 0; bucket < buckets && kind.is_seen; ++bucket) {
        kind.all_hits += kind.hits[bucket];
        kind.expected_hits += kind.trials[bucket] * baseline[bucket];
      }
    }

    std::array<float, kinds> factors{};
    factors.fill(1);
    for (std::size_t trait = 0; trait < traits; ++trait) {
      std::array<float, levels> found{};
      std::array<float, levels> expected{};
      for (std::size_t kind = 0; kind < kinds; ++kind) {
        if (trait > 0 && is_atypical(kind)) continue;
        found[level_of(kind, trait)] += kinds_[kind].all_hits;
        expected[level_of(kind, trait)] += kinds_[kind].expected_hits * factors[kind];
      }
      for (std::size_t kind = 0; kind < kinds; ++kind)
        factors[kind] *= (found[level_of(kind, trait)] + prior_hits) / (expected[level_of(kind, trait)] + prior_hits);
    }

    for (std::size_t index = 0; index < kinds; ++index) {
      const kind_record& kind = kinds_[index];
      const float factor =
          factors[index] * (kind.all_hits + prior_hits) / (kind.expected_hits * factors[index] + prior_hits);
      by_bucket chances{};
      for (std::size_t bucket = 0; bucket < buckets; ++bucket)
        chances[bucket] = lesser(
            0.99F, (kind.hits[bucket] + prior_hits) / (kind.trials[bucket] + prior_hits / (baseline[bucket] * factor)));
      fill_worths(chances, &worths_[index * (buckets + 1)]);
    }
  }

  /// Computes `worth` for each age bucket, from the oldest to the youngest. A bucket's time is extended over the later
  /// buckets for as long as that raises the hits per epoch.
  static void fill_worths(const by_bucket& chances, float* worths) noexcept {
    struct stretch {
      float hits;
      float time;
      float survival;
    };
    std::array<stretch, buckets> later{};
    std::size_t count = 0;
    for (std::size_t bucket = buckets; bucket-- > 0;) {
      // On average, a block is released halfway through an epoch.
      stretch held{chances[bucket], bucket == 0 ? 0.5F : 1, 1 - chances[bucket]};
      const auto join = [&](stretch next) {
        held = {held.hits + held.survival * next.hits, held.time + held.survival * next.time,
                greater(1e-9F, held.survival * next.survival)};
      };
      for (std::size_t doubling = 1; doubling < bucket / 4; ++doubling) join(held);
      while (count > 0 && later[count - 1].hits * held.time > held.hits * later[count - 1].time) join(later[--count]);
      later[count++] = held;
      worths[bucket] = held.hits / held.time;
    }
  }

  std::vector<kind_record> kinds_;
  std::vector<float> worths_;  // [kind][bucket], with a final 0 for ages past the horizon
  std::uint32_t epoch_ = 0;
};

}  // namespace kvcache::detail
