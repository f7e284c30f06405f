#pragma once

// The flags with which the example programs name policies.

#include <algorithm>
#include <kvcache/any_cache.hpp>
#include <string>
#include <vector>

#include "policies/storage_names.hpp"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;       // NOLINT(readability-identifier-naming)
class Option;    // NOLINT(readability-identifier-naming)
}  // namespace CLI

namespace policies {

struct eviction_choice {
  std::string name = "lru";
  int budget = 1024;
  int sinks = 4;
  int recent = kvcache::token_budget().recent;
  int block_size = 0;

  [[nodiscard]] bool is_window() const { return name.ends_with("window"); }
  [[nodiscard]] bool is_budget() const { return name.starts_with("budget-"); }
  /// Whether a sequence can go on past the model's context.
  [[nodiscard]] bool streams() const { return is_window() || is_budget(); }

  /// Attention goes to single tokens, so on the CPU a budget that watches it gets small blocks, if the format
  /// allows. 0 leaves the choice to the cache.
  [[nodiscard]] int block_size_for(const std::string& storage, bool is_on_cpu) const {
    const bool watches = is_budget() && name != "budget-fifo" && name != "budget-position";
    return block_size == 0 && watches && is_on_cpu && !storage.starts_with("int") ? 4 : block_size;
  }

  /// `context` is the length that the model was trained on.
  [[nodiscard]] kvcache::cache_policies with(const std::string& storage, const std::string& backend,
                                             std::size_t context) const {
    return {storage,
            name,
            backend,
            {budget, sinks, recent, static_cast<int>(std::min<std::size_t>(context, 1'000'000'000))}};
  }

  [[nodiscard]] kvcache::token_retention retention() const {
    const int kept = name == "window" ? 0 : sinks;
    return {.sinks = kept, .window = budget - kept};
  }
};

/// Lets `option` take `names`, and their other spellings.
void accept_storage(CLI::Option& option, const std::vector<std::string>& names);

/// Lets `option` take a share above 0, and up to 1.
void accept_share(CLI::Option& option);

/// For --read-share. Throws if the policy drops tokens.
void require_every_token(const eviction_choice& chosen);

/// Adds --eviction, --budget, --sinks, --recent and --block-size, and parses the command line. Exits after printing the
/// help or a usage error.
[[nodiscard]] eviction_choice parse(CLI::App& app, int argc, char** argv);

/// The same, but --eviction and --budget take lists. Returns each lossy policy at each budget.
[[nodiscard]] std::vector<eviction_choice> parse_several(CLI::App& app, int argc, char** argv);

}  // namespace policies
