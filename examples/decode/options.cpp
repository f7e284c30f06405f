#include "decode/options.hpp"

#include <CLI/CLI.hpp>

namespace decode {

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
      ->required()
      ->trigger_on_parse();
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
  app.add_option("--chunk", chosen.chunk, "Prompt tokens that one step reads")->check(counts);
  app.add_option("--threads", chosen.threads, "0 is one for each CPU")->check(CLI::Range(0, 1024));
  app.add_flag("--json", chosen.json, "Print a line of JSON for each request");
  chosen.eviction = policies::parse(app, argc, argv);
  return chosen;
}

}  // namespace decode
