// Measures what lossy policies cost a model, on real text. docs/eviction.md and docs/formats.md give the methods.

#include <CLI/CLI.hpp>
#include <iomanip>
#include <iostream>

#include "files/text_file.hpp"
#include "quality/study.hpp"

namespace quality {
namespace {

struct options {
  std::string model = "HuggingFaceTB/SmolLM2-135M-Instruct";
  std::string text;
  std::string mode = "divergence";
  std::size_t tokens = 2048;
  std::size_t samples = 10;
  std::vector<contender> contenders;
  int threads = 0;
  bool json = false;
};

options parse_options(int argc, char** argv) {
  options chosen;
  std::vector<std::string> formats{"f16"};
  std::vector<double> shares;
  CLI::App app("Measures what a storage format or an eviction policy costs a model, on real text.", "kvcache-quality");
  app.footer("--storage, --read-share, --eviction and --budget take lists, and every combination is measured.");
  app.option_defaults()->always_capture_default();
  app.add_option("--model", chosen.model, "A Hugging Face name, or a folder")->type_name("NAME_OR_FOLDER");
  app.add_option("--text", chosen.text, "The text")->type_name("FILE")->required();
  app.add_option("--mode", chosen.mode,
                 "Divergence from a full f32 cache; streaming, beside a fresh context; or retrieval of buried facts")
      ->check(CLI::IsMember({"divergence", "streaming", "retrieval"}));
  app.add_option("--tokens", chosen.tokens, "The length of a sequence")->check(CLI::Range(2, 100'000'000));
  app.add_option("--samples", chosen.samples, "Strides that streaming scores, or texts that retrieval reads")
      ->check(CLI::Range(1, 1'000'000));
  policies::accept_storage(*app.add_option("--storage", formats, "The format of keys and values"), storage_names());
  policies::accept_share(*app.add_option("--read-share", shares,
                                         "Of its context, the share that each of the last 256 tokens reads, or each of "
                                         "a question's; only those are scored")
                              ->default_str(""));
  app.add_option("--threads", chosen.threads, "0 is one for each CPU")->check(CLI::Range(0, 1024));
  app.add_flag("--json", chosen.json, "Print a line of JSON for each combination");
  for (const policies::eviction_choice& eviction : policies::parse_several(app, argc, argv)) {
    if (!shares.empty()) policies::require_every_token(eviction);
    for (const std::string& storage : formats) {
      if (shares.empty()) chosen.contenders.push_back({storage, eviction});
      for (const double share : shares) chosen.contenders.push_back({storage, eviction, share});
    }
  }
  if (!shares.empty() && chosen.mode == "streaming")
    throw std::runtime_error("--read-share needs --mode divergence or retrieval");
  if (!shares.empty() && chosen.mode == "divergence" && chosen.tokens <= selective_tokens)
    throw std::runtime_error("--tokens (" + std::to_string(chosen.tokens) + ") must be more than the " +
                             std::to_string(selective_tokens) + " that --read-share scores");
  return chosen;
}

/// Past its context a model breaks down, which only streaming sets out to show.
void check_length(const options& chosen, std::size_t longest_context) {
  const bool needs_full_cache =
      chosen.mode == "divergence" || std::any_of(chosen.contenders.begin(), chosen.contenders.end(),
                                                 [](const contender& one) { return !one.eviction.streams(); });
  if (chosen.tokens > longest_context && needs_full_cache && chosen.mode != "streaming") {
    throw std::runtime_error("--tokens (" + std::to_string(chosen.tokens) + ") is more than the model's context of " +
                             std::to_string(longest_context) + ": use --mode streaming");
  }
}

std::vector<kvcache::token_id> read_tokens(const options& chosen, const llm::tokenizer& tokenizer) {
  constexpr std::size_t longest_token = 256;
  const std::size_t wanted = chosen.tokens * (chosen.mode == "retrieval" ? chosen.samples : 1);
  std::vector<kvcache::token_id> tokens = tokenizer.encode(files::read_text(chosen.text, wanted * longest_token), true);
  if (tokens.size() < chosen.tokens) {
    throw std::runtime_error(chosen.text + " has " + std::to_string(tokens.size()) + " tokens, fewer than --tokens (" +
                             std::to_string(chosen.tokens) + ")");
  }
  return tokens;
}

void print_for_people(const nlohmann::ordered_json& line) {
  std::string name = line["storage"];
  if (line.contains("budget")) name += " " + line["eviction"].get<std::string>() + " " + line["budget"].dump();
  std::cout << std::left << std::setw(27) << name + " " << std::setprecision(4);
  for (const auto& field : line.items()) {
    if (field.value().is_number_float())
      std::cout << field.key() << ' ' << std::setw(11) << field.value().get<double>();
  }
  std::cout << '\n';
}

void run(const options& chosen) {
  const llm::model_files files(chosen.model);
  const llm::llama_config config = llm::read_config(files);
  check_length(chosen, config.longest_context);
  const auto tokenizer = llm::tokenizer::read(files);
  const std::vector<kvcache::token_id> text = read_tokens(chosen, tokenizer);
  kvcache::cpu_context cpu(chosen.threads);
  llm::llama model(files, config, cpu, llm::rounding::fastest);

  auto* measure = measure_divergence;
  if (chosen.mode == "streaming") measure = measure_streaming;
  if (chosen.mode == "retrieval") measure = measure_retrieval;
  for (const auto& line : measure({model, cpu, tokenizer, chosen.contenders, text, chosen.tokens, chosen.samples})) {
    if (chosen.json) {
      std::cout << line << '\n';
    } else {
      print_for_people(line);
    }
  }
}

}  // namespace
}  // namespace quality

int main(int argc, char** argv) {
  try {
    quality::run(quality::parse_options(argc, argv));
    return 0;
  } catch (const std::bad_alloc&) {
    std::cerr << "error: out of memory: lower --tokens\n";
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  return 1;
}
