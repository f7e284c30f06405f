#include "decode/options.hpp"

#include <CLI/CLI.hpp>

#include "files/text_file.hpp"

namespace decode {
namespace {

constexpr std::size_t max_prompt_mib = 16;

std::string read_prompt(const std::string& path) {
  std::string prompt = files::read_whole_text(path, max_prompt_mib);
  if (prompt.empty()) throw std::runtime_error("--prompt-file " + path + " is empty");
  return prompt;
}

}  // namespace

options parse_options(int argc, char** argv) {
  options chosen;
  CLI::App app("Answers prompts with a Llama-family model, through a paged KV cache.", "kvcache-decode");
  app.option_defaults()->always_capture_default();
  const CLI::Range counts(1, 1'000'000'000);

  app.add_option("--model", chosen.model, "A Hugging Face name, or a folder")->type_name("NAME_OR_FOLDER");
  // A callback, because CLI11 would read a vector's "[a,b]" as two values.
  app.add_option_function<std::string>(
         "--prompt", [&](const std::string& prompt) { chosen.prompts.push_back(prompt); },
         "A request; repeat it for several at once")
      ->trigger_on_parse();
  app.add_option_function<std::string>(
         "--prompt-file", [&](const std::string& path) { chosen.prompts.push_back(read_prompt(path)); },
         "A request from a file, or from standard input with -")
      ->type_name("FILE")
      ->trigger_on_parse();
  app.callback([&] {
    if (chosen.prompts.empty()) throw CLI::RequiredError("--prompt or --prompt-file");
  });
  auto* system = app.add_option_function<std::string>(
      "--system", [&](const std::string& text) { chosen.system = text; }, "The system prompt of every request");
  app.add_flag("--raw", chosen.raw, "Use no chat template")->excludes(system);

  app.add_option("--max-tokens", chosen.max_tokens, "The longest answer")->check(counts);
  app.add_flag("--ignore-eos", chosen.ignore_eos, "Go on past the end of an answer");
  app.add_option("--temperature", chosen.temperature, "0 is greedy")->check(CLI::Range(0.0, 100.0));
  app.add_option("--seed", chosen.seed, "For a temperature above 0");

  app.add_option("--backend", chosen.backend, "Where the cache and attention are")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  policies::accept_storage(*app.add_option("--storage", chosen.storage, "The format of keys and values"),
                           policies::storage_names);
  app.add_option("--pool-mib", chosen.pool_mib, "The size of the cache")->check(CLI::Range(0.001, 1e7));
  auto* slow = app.add_option("--slow-mib", chosen.slow_mib, "Slower memory besides, to which old blocks move")
                   ->check(CLI::Range(0.001, 1e9));
  app.add_option("--slow-dir", chosen.slow_dir, "On the CPU, slower memory is a file in this folder")
      ->type_name("FOLDER")
      ->needs(slow);
  app.add_option("--chunk", chosen.chunk, "Prompt tokens that one step reads")->check(counts);
  app.add_option("--threads", chosen.threads, "0 is one for each CPU")->check(CLI::Range(0, 1024));
  auto* no_cache = app.add_flag("--no-cache", chosen.no_cache,
                                "Compute all tokens again at every step, to see what the cache saves");
  app.add_option("--draft", chosen.drafts, "Guess up to this many tokens a step, from where the text has repeated")
      ->check(CLI::Range(0, kvcache::max_tree_drafts))
      ->excludes(no_cache);
  policies::accept_share(*app.add_option("--read-share", chosen.reading.share,
                                         "Of its context, the share that each token of an answer reads"));
  auto* sweep =
      app.add_option("--sweep", chosen.sweep, "Repeat the first prompt to these lengths, and print a table of speeds")
          ->delimiter(',')
          ->check(counts);

  auto* folder =
      app.add_option("--cache-dir", chosen.cache_dir, "Keep prefixes in this folder too")->type_name("FOLDER");
  app.add_option("--disk-mib", chosen.disk_mib, "The folder's limit")->check(CLI::Range(0.01, 1e9))->needs(folder);
  for (CLI::Option* tier :
       {folder,
        app.add_option("--host-mib", chosen.host_mib, "Keep prefixes in this much host memory too")
            ->check(CLI::Range(0.0, 1e7)),
        app.add_option("--remote", chosen.remote, "Keep prefixes in a Valkey or Redis server too")->type_name("URL")}) {
    tier->excludes(no_cache)->excludes(sweep);
  }
  app.add_flag("--json", chosen.json, "Print a line of JSON for each request");
  chosen.eviction = policies::parse(app, argc, argv);
  if (app.count("--storage") > 0) chosen.swept_storage = {chosen.storage};
  if (!chosen.sweep.empty() && app.count("--max-tokens") == 0) chosen.max_tokens = 33;
  if (chosen.no_cache && chosen.eviction.is_budget())
    throw std::runtime_error("--no-cache cannot go with a budget, whose choices depend on the earlier steps");
  if (chosen.drafts > 0 && chosen.eviction.is_budget())
    throw std::runtime_error("--draft cannot go with a budget, whose choices depend on where the steps end");
  if (chosen.slow_mib > 0 && chosen.slow_dir.empty() == (chosen.backend == "cpu"))
    throw std::runtime_error("--slow-mib needs --slow-dir on the CPU, and with CUDA takes pinned host memory instead");
  if (chosen.reading.is_on()) policies::require_every_token(chosen.eviction);
  return chosen;
}

}  // namespace decode
