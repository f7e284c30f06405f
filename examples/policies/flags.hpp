#pragma once

// The flags with which the example programs name policies.

#include <kvcache/core/visibility.hpp>
#include <string>
#include <vector>

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;       // NOLINT(readability-identifier-naming)
class Option;    // NOLINT(readability-identifier-naming)
}  // namespace CLI

namespace policies {

struct eviction_choice {
  std::string name = "lru";
  int budget = 1024;
  int sinks = 4;

  [[nodiscard]] bool streams() const { return name == "sink-window"; }
  [[nodiscard]] kvcache::token_retention retention() const { return {.sinks = sinks, .window = budget - sinks}; }
};

inline const std::vector<std::string> storage_names{"f32", "f16", "bf16", "int8", "fp8-e4m3", "fp8-e5m2", "int4"};

/// Lets `option` take `names`, and `fp8` for `fp8-e4m3`.
void accept_storage(CLI::Option& option, const std::vector<std::string>& names);

/// Adds --eviction, --budget and --sinks, and parses the command line. Exits after printing the help or a
/// usage error.
void parse(CLI::App& app, eviction_choice& chosen, int argc, char** argv);

}  // namespace policies
