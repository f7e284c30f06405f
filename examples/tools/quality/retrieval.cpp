#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <stdexcept>

#include "quality/study.hpp"

namespace quality {
namespace {

/// One is buried at each depth. They share few words, so that reading one draws no attention to another.
constexpr std::array openings{"The combination of the safe is", "Our winning lottery ticket was",
                              "Her steamship bears registry number", "His telephone extension ends in",
                              "That locomotive has serial code"};
constexpr std::size_t depths = openings.size();

constexpr std::size_t percent_of(std::size_t depth) { return (200 * depth + 100) / (2 * depths); }

struct fact {
  std::vector<kvcache::token_id> statement;
  std::vector<kvcache::token_id> recital;  ///< The statement up to its last digit.
  std::size_t cue;                         ///< The tokens of the recital that do not depend on the number.
};

fact make_fact(const llm::tokenizer& tokenizer, const std::string& opening, std::mt19937& random) {
  const std::string recital = "\n" + opening + " " + std::to_string(10'000 + random() % 90'000);
  fact made{tokenizer.encode(recital + ".\n", false), tokenizer.encode(recital, false), 0};
  const auto cue = tokenizer.encode("\n" + opening + " ", false);
  made.cue = static_cast<std::size_t>(
      std::mismatch(cue.begin(), cue.end(), made.recital.begin(), made.recital.end()).first - cue.begin());
  return made;
}

/// `text`, with the facts written over it.
std::vector<kvcache::token_id> bury(token_span text, const std::vector<fact>& facts) {
  std::vector<kvcache::token_id> buried(text.begin(), text.end());
  for (std::size_t depth = 0; depth < depths; ++depth) {
    const std::vector<kvcache::token_id>& statement = facts[depth].statement;
    if (2 * depths * statement.size() > text.size())
      throw std::runtime_error("--tokens (" + std::to_string(text.size()) + ") is too few to bury the facts in");
    std::copy(statement.begin(), statement.end(), &buried[text.size() * percent_of(depth) / 100]);
  }
  return buried;
}

/// For each reader, whether greedy decoding would go on from the cue to the whole number.
std::vector<bool> ask(panel& readers, const fact& wanted, std::size_t vocabulary) {
  const token_span recital = wanted.recital;
  std::vector<bool> recalls(readers.size(), true);
  for (std::size_t index = 0; index < readers.size(); ++index) readers[index].digress();
  for (std::size_t first = 0; first + 1 < recital.size(); first += readers.chunk()) {
    const std::size_t count = std::min(readers.chunk(), recital.size() - 1 - first);
    readers.read(recital.subspan(first, count));
    const std::span<const float> logits = readers.logits();
    for (std::size_t at = 0; at < readers.size() * count; ++at) {
      const std::size_t next = first + at % count + 1;
      const auto row = logits.subspan(at * vocabulary, vocabulary);
      if (next >= wanted.cue && std::max_element(row.begin(), row.end()) - row.begin() != recital[next])
        recalls[at / count] = false;
    }
  }
  for (std::size_t index = 0; index < readers.size(); ++index) readers[index].resume();
  return recalls;
}

}  // namespace

results measure_retrieval(const study& work) {
  constexpr std::size_t longest_question = 128;
  std::mt19937 random(1);
  std::vector<std::array<double, depths>> recalled(work.contenders.size());
  std::vector<std::size_t> held(work.contenders.size());
  std::vector<std::size_t> read(work.contenders.size());
  for (std::size_t trial = 0; trial < work.samples; ++trial) {
    std::vector<fact> facts;
    facts.reserve(depths);
    for (std::size_t depth = 0; depth < depths; ++depth)
      facts.push_back(make_fact(work.tokenizer, openings.at((trial + depth) % depths), random));
    const std::size_t start = (work.text.size() - work.tokens) * trial / work.samples;
    panel readers(work.model, work.cpu, work.contenders, work.tokens + longest_question);
    readers.read_prompt(bury(work.text.subspan(start, work.tokens), facts));

    for (std::size_t depth = 0; depth < depths; ++depth) {
      const std::vector<bool> recalls = ask(readers, facts[depth], work.model.config().vocabulary);
      for (std::size_t index = 0; index < readers.size(); ++index) recalled[index].at(depth) += recalls[index] ? 1 : 0;
    }
    for (std::size_t index = 0; index < readers.size(); ++index) {
      held[index] = readers[index].held_bytes();
      read[index] = readers[index].read_bytes();
    }
    show_progress(trial * work.tokens, (trial + 1) * work.tokens, work.samples * work.tokens);
  }

  results lines;
  for (std::size_t index = 0; index < work.contenders.size(); ++index) {
    nlohmann::ordered_json& line = lines.emplace_back(describe(work.contenders[index], work.tokens));
    line["mib"] = mebibytes(held[index]);
    line["read_mib"] = mebibytes(read[index]);
    line["recall"] = std::accumulate(recalled[index].begin(), recalled[index].end(), 0.0) /
                     static_cast<double>(depths * work.samples);
    for (std::size_t depth = 0; depth < depths; ++depth)
      line["depth_" + std::to_string(percent_of(depth))] =
          recalled[index].at(depth) / static_cast<double>(work.samples);
  }
  return lines;
}

}  // namespace quality
