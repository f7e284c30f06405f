#include "policies/flags.hpp"

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <kvcache/core/version.hpp>

namespace policies {

void accept_storage(CLI::Option& option, const std::vector<std::string>& names) {
  option.transform(CLI::IsMember(names))->transform([](std::string name) {
    if (name.starts_with("fp8_")) name[3] = '-';
    return name == "fp8" ? "fp8-e4m3" : name;
  });
}

void parse(CLI::App& app, eviction_choice& chosen, int argc, char** argv) {
  app.set_version_flag("--version", std::string(kvcache::version));
  app.add_option("--eviction", chosen.name, "The eviction policy")
      ->transform(CLI::IsMember({"lru", "lfu", "fifo", "sink-window"}))
      ->transform([](const std::string& name) { return name == "sink_window" ? "sink-window" : name; });
  const auto* budget =
      app.add_option("--budget", chosen.budget, "For sink-window: tokens that a sequence keeps, sinks included")
          ->check(CLI::Range(1, 1'000'000'000));
  const auto* sinks = app.add_option("--sinks", chosen.sinks, "For sink-window: first tokens that stay")
                          ->check(CLI::Range(0, 1'000'000));
  try {
    app.parse(argc, argv);
    if (!chosen.streams() && budget->count() + sinks->count() > 0)
      throw CLI::ValidationError("--budget and --sinks need --eviction sink-window");
    if (chosen.budget <= chosen.sinks)
      throw CLI::ValidationError("--budget must be at least " + std::to_string(chosen.sinks + 1) +
                                 ", one more than --sinks");
  } catch (const CLI::ParseError& error) {
    std::exit(app.exit(error));
  }
}

}  // namespace policies
