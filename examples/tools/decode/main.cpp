#include <exception>
#include <iostream>
#include <new>
#include <optional>
#include <string>
#include <vector>

#include "decode/job.hpp"
#include "decode/stores.hpp"
#include "llm/chat_template.hpp"

namespace decode {
namespace {

std::vector<request> make_requests(const options& chosen, const llm::model_files& files,
                                   const llm::tokenizer& tokenizer, std::size_t longest_context) {
  const auto prompts = chosen.raw ? chosen.prompts : llm::apply_chat_template(files, chosen.system, chosen.prompts);
  std::vector<request> requests;
  for (const std::string& prompt : prompts) {
    const auto tokens = tokenizer.encode(prompt, chosen.raw);
    const std::string name = "prompt " + std::to_string(requests.size() + 1);
    if (tokens.empty()) throw std::runtime_error(name + " is empty");
    if (!chosen.eviction.streams() && tokens.size() > longest_context) {
      throw std::runtime_error(name + " has " + std::to_string(tokens.size()) +
                               " tokens and can never fit the model's context of " + std::to_string(longest_context) +
                               ": shorten it, or use --eviction sink-window");
    }
    requests.push_back(
        {.tokens = tokens, .prompt_size = tokens.size(), .random = std::mt19937(chosen.seed + requests.size())});
  }
  return requests;
}

/// Answers one prompt, repeated to each length, in each format.
void sweep(options chosen, const request& first, std::size_t longest_context, const auto& answer) {
  for (const std::size_t length : chosen.sweep) {
    if (!chosen.eviction.streams() && length + chosen.max_tokens > longest_context) {
      throw std::runtime_error("--sweep " + std::to_string(length) + " and --max-tokens " +
                               std::to_string(chosen.max_tokens) + " do not fit the model's context of " +
                               std::to_string(longest_context));
    }
  }
  if (!chosen.json) std::cout << " context   storage  first token, ms  tokens/s  attention in a step\n";
  chosen.ignore_eos = true;
  for (const std::size_t length : chosen.sweep) {
    for (const std::string& storage : chosen.swept_storage) {
      request repeated{.tokens = {}, .prompt_size = length, .random = first.random};
      for (std::size_t at = 0; at < length; ++at) repeated.tokens.push_back(first.tokens[at % first.prompt_size]);
      chosen.storage = storage;
      answer(chosen, {&repeated, 1});
    }
  }
}

void run(const options& chosen) {
  const bool on_cuda = chosen.backend == "cuda";
  if (on_cuda) require_cuda();
  const llm::model_files files(chosen.model);
  const llm::llama_config config = llm::read_config(files);
  const auto tokenizer = llm::tokenizer::read(files);
  std::vector<request> requests = make_requests(chosen, files, tokenizer, config.longest_context);

  kvcache::cpu_context cpu(chosen.threads);
  llm::llama model(files, config, cpu, llm::rounding::same_in_any_batch);
  const auto answer = [&](const options& with, std::span<request> asked) {
    report output(with, tokenizer, asked);
    const job work{with, model, cpu, asked, output, with.has_tiers() ? identity_of(files) : ""};
    on_cuda ? run_on_cuda(work) : run_on_cpu(work);
  };
  chosen.sweep.empty() ? answer(chosen, requests) : sweep(chosen, requests.front(), config.longest_context, answer);
}

}  // namespace
}  // namespace decode

int main(int argc, char** argv) {
  try {
    decode::run(decode::parse_options(argc, argv));
    return 0;
  } catch (const std::bad_alloc&) {
    std::cerr << "error: out of memory: lower --pool-mib or --chunk\n";
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  return 1;
}
