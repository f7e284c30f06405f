#include "policies/flags.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdlib>
#include <functional>
#include <kvcache/core/version.hpp>
#include <stdexcept>

namespace policies {
namespace {

void check(const CLI::App& app, const std::vector<eviction_choice>& choices) {
  const auto any = [&](auto property) { return std::any_of(choices.begin(), choices.end(), std::mem_fn(property)); };
  if (!any(&eviction_choice::streams) && app.count("--budget") + app.count("--sinks") > 0)
    throw CLI::ValidationError("--budget and --sinks need --eviction sink-window, window or one of budget-*");
  if (!any(&eviction_choice::is_budget) && app.count("--recent") > 0)
    throw CLI::ValidationError("--recent needs an --eviction that is one of budget-*");
  for (const eviction_choice& chosen : choices) {
    if (chosen.is_window() && chosen.retention().window < 1)
      throw CLI::ValidationError("--budget must be at least " + std::to_string(chosen.sinks + 1) +
                                 ", one more than --sinks");
  }
}

std::vector<eviction_choice> parse_choices(CLI::App& app, bool takes_lists, int argc, char** argv) {
  eviction_choice common;
  std::vector<std::string> names{common.name};
  std::vector<int> budgets{common.budget};
  const std::vector<std::string> eviction_names(kvcache::any_eviction::names.begin(),
                                                kvcache::any_eviction::names.end());
  const CLI::Range counts(1, 1'000'000'000);
  app.set_version_flag("--version", std::string(kvcache::version));
  auto* name = takes_lists ? app.add_option("--eviction", names) : app.add_option("--eviction", names.front());
  name->description("The eviction policy")->transform(CLI::IsMember(eviction_names))->transform([](std::string given) {
    std::replace(given.begin(), given.end(), '_', '-');
    return given;
  });
  auto* budget = takes_lists ? app.add_option("--budget", budgets) : app.add_option("--budget", budgets.front());
  budget->description("Tokens that a sequence keeps, sinks included")->check(counts);
  app.add_option("--sinks", common.sinks, "First tokens that always stay; window has none")
      ->check(CLI::Range(0, 1'000'000));
  app.add_option("--recent", common.recent, "Latest tokens that always stay, under budget-*")->check(counts);
  app.add_option("--block-size", common.block_size, "Tokens in a block; 0 suits the format and the policy")
      ->check(CLI::Range(0, 4096));

  std::vector<eviction_choice> choices;
  try {
    app.parse(argc, argv);
    for (const std::string& chosen : names) {
      common.name = chosen;
      for (const int tokens : budgets) {
        common.budget = tokens;
        choices.push_back(common);
        if (!common.streams()) break;
      }
    }
    check(app, choices);
  } catch (const CLI::ParseError& error) {
    std::exit(app.exit(error));
  }
  return choices;
}

}  // namespace

void accept_storage(CLI::Option& option, const std::vector<std::string>& names) {
  option.transform(CLI::IsMember(names))->transform(kvcache::canonical_format_name);
}

void accept_share(CLI::Option& option) {
  option.check([](const std::string& given) {
    char* end = nullptr;
    const float share = std::strtof(given.c_str(), &end);
    return *end == 0 && 0 < share && share <= 1 ? "" : given + " must be a number above 0 and at most 1, such as 0.25";
  });
}

void require_every_token(const eviction_choice& chosen) {
  if (chosen.streams())
    throw std::runtime_error("--read-share chooses among all tokens, so it cannot go with --eviction " + chosen.name);
}

eviction_choice parse(CLI::App& app, int argc, char** argv) { return parse_choices(app, false, argc, argv).front(); }

std::vector<eviction_choice> parse_several(CLI::App& app, int argc, char** argv) {
  return parse_choices(app, true, argc, argv);
}

}  // namespace policies
