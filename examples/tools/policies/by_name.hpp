#pragma once

// From the names of policies, given at run time, to their types.

#include <algorithm>
#include <kvcache/kvcache.hpp>
#include <string>

#include "policies/flags.hpp"
#include "policies/named_order.hpp"

namespace policies {

/// Calls `use(storage)` if `name` is one of `storage_names`.
void with_storage(const std::string& name, const auto& use) {
  with_format(name, [&]<class Format>(Format /*format*/) { use(kvcache::kv<Format>()); });
}

/// One type for all the rankings, so that a program compiles one cache for them.
class named_ranking {
 public:
  named_ranking() = default;
  explicit named_ranking(const std::string& name) {
    if (name == "budget-fifo") *this = {kvcache::fifo::worth, false};
    if (name == "budget-lru") *this = {kvcache::lru::worth, true};
    if (name == "budget-lfu") *this = {kvcache::lfu::worth, true};
    if (name == "budget-position") *this = {kvcache::position_weighted::worth, false};
  }

  [[nodiscard]] double worth(const kvcache::held_block& block) const noexcept { return worth_(block); }
  [[nodiscard]] bool watches_attention() const noexcept { return watches_; }

 private:
  using worth_function = double (*)(const kvcache::held_block&) noexcept;
  named_ranking(worth_function function, bool watches) : worth_(function), watches_(watches) {}

  worth_function worth_ = kvcache::attention_weighted::worth;
  bool watches_ = true;
};

/// `context` is the length that the model was trained on.
inline kvcache::budget<named_ranking> budget_of(const eviction_choice& chosen, std::size_t context) {
  return kvcache::budget<named_ranking>({.tokens = chosen.budget,
                                         .sinks = chosen.sinks,
                                         .recent = chosen.recent,
                                         .context = static_cast<int>(std::min<std::size_t>(context, 1'000'000'000))},
                                        named_ranking(chosen.name));
}

void with_eviction(const eviction_choice& chosen, std::size_t context, const auto& use) {
  if (!chosen.streams()) use(named_order(chosen.name));
  if (chosen.is_window()) use(kvcache::sink_window<>(chosen.retention()));
  if (chosen.is_budget()) use(budget_of(chosen, context));
}

}  // namespace policies
