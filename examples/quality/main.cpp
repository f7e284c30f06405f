// Feeds real text through caches of lossy policies, and compares the model's predictions with those from
// a full f32 cache.

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cmath>
#include <iomanip>
#include <iostream>

#include "llm/tokenizer.hpp"
#include "quality/reader.hpp"
#include "quality/score.hpp"
#include "quality/text_file.hpp"

namespace quality {
namespace {

constexpr std::size_t chunk = 128;

struct options {
  std::string model = "HuggingFaceTB/SmolLM2-135M-Instruct";
  std::string text;
  std::size_t tokens = 2048;
  std::vector<std::string> storage{"f16"};
  policies::eviction_choice eviction;
  int threads = 0;
  bool json = false;
};

options parse_options(int argc, char** argv) {
  options chosen;
  CLI::App app("Measures what a storage format or an eviction policy costs a model, on real text.", "kvcache-quality");
  app.option_defaults()->always_capture_default();
  app.add_option("--model", chosen.model, "A Hugging Face name, or a folder")->type_name("NAME_OR_FOLDER");
  app.add_option("--text", chosen.text, "The text, read from its start")->type_name("FILE")->required();
  app.add_option("--tokens", chosen.tokens, "How much of it, as one sequence")->check(CLI::Range(2, 100'000'000));
  policies::accept_storage(*app.add_option("--storage", chosen.storage, "Formats, which share one reference run"),
                           storage_names());
  app.add_option("--threads", chosen.threads, "0 is one for each CPU")->check(CLI::Range(0, 1024));
  app.add_flag("--json", chosen.json, "Print a line of JSON for each format");
  policies::parse(app, chosen.eviction, argc, argv);
  return chosen;
}

std::vector<kvcache::token_id> read_tokens(const options& chosen, const llm::model_files& files,
                                           const llm::llama_config& config) {
  if (chosen.tokens > config.longest_context && !chosen.eviction.streams()) {
    throw std::runtime_error("--tokens (" + std::to_string(chosen.tokens) + ") is more than the model's context of " +
                             std::to_string(config.longest_context));
  }
  constexpr std::size_t longest_token = 256;
  const auto tokenizer =
      files.read_json("tokenizer.json", [](const nlohmann::json& file) { return llm::tokenizer(file); });
  std::vector<kvcache::token_id> tokens = tokenizer.encode(read_text(chosen.text, chosen.tokens * longest_token), true);
  if (tokens.size() < chosen.tokens) {
    throw std::runtime_error(chosen.text + " has " + std::to_string(tokens.size()) + " tokens, fewer than --tokens (" +
                             std::to_string(chosen.tokens) + ")");
  }
  tokens.resize(chosen.tokens);
  return tokens;
}

/// One line that is rewritten on a terminal, and otherwise a line for each tenth.
void show_progress(std::size_t before, std::size_t done, std::size_t all) {
  const bool rewrites = ::isatty(STDERR_FILENO) != 0 && done != all;
  if (rewrites || before * 10 / all != done * 10 / all)
    std::cerr << done << " of " << all << " tokens" << (rewrites ? '\r' : '\n');
}

void print(const options& chosen, const std::string& storage, const score& total, double bits) {
  const nlohmann::ordered_json line{{"storage", storage},
                                    {"tokens", chosen.tokens},
                                    {"perplexity", std::exp(total.surprise / total.positions)},
                                    {"kl", total.divergence / total.positions},
                                    {"top1_agreement", total.agreements / total.positions},
                                    {"bits_per_value", bits}};
  if (chosen.json) {
    std::cout << line << '\n';
    return;
  }
  std::cout << std::left << std::setw(14) << storage << std::setprecision(4);
  for (const char* name : {"perplexity", "kl", "top1_agreement", "bits_per_value"})
    std::cout << name << ' ' << std::setw(11) << line[name].get<double>();
  std::cout << '\n';
}

void run(const options& chosen) {
  const llm::model_files files(chosen.model);
  const llm::llama_config config = llm::read_config(files);
  const std::vector<kvcache::token_id> tokens = read_tokens(chosen, files, config);
  kvcache::cpu_context cpu(chosen.threads);
  llm::llama model(files, config, cpu, llm::rounding::fastest);

  const reader reference = make_reader(model, cpu, "f32", {}, tokens.size(), chunk);
  std::vector<reader> readers;
  readers.reserve(chosen.storage.size());
  for (const std::string& storage : chosen.storage)
    readers.push_back(make_reader(model, cpu, storage, chosen.eviction, tokens.size(), chunk));

  std::vector<score> totals(readers.size());
  std::vector<float> expected;
  for (std::size_t first = 0; first < tokens.size(); first += chunk) {
    const auto ids = std::span(tokens).subspan(first, std::min(chunk, tokens.size() - first));
    const std::span<const float> exact = reference.feed(ids);
    expected.assign(exact.begin(), exact.end());
    std::vector<score> scores(std::min(ids.size(), tokens.size() - first - 1));  // the last token predicts nothing
    for (std::size_t index = 0; index < readers.size(); ++index) {
      const std::span<const float> logits = readers[index].feed(ids);
      cpu.parallel_for(static_cast<int>(scores.size()), [&](int token) {
        const auto at = static_cast<std::size_t>(token);
        scores[at] = compare(logits.subspan(at * config.vocabulary, config.vocabulary),
                             std::span(expected).subspan(at * config.vocabulary, config.vocabulary),
                             std::min(static_cast<std::size_t>(tokens[first + at + 1]), config.vocabulary - 1));
      });
      for (const score& one : scores) totals[index] += one;
    }
    show_progress(first, first + ids.size(), tokens.size());
  }

  const kvcache::model_shape& shape = config.attention;
  const double values = 2.0 * shape.layers * shape.kv_heads * shape.head_size * static_cast<double>(tokens.size());
  for (std::size_t index = 0; index < readers.size(); ++index)
    print(chosen, chosen.storage[index], totals[index], 8 * static_cast<double>(readers[index].held_bytes()) / values);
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
