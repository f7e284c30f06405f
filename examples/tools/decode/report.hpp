#pragma once

#include <cstddef>
#include <kvcache/manager/requests.hpp>
#include <kvcache/tier/tier.hpp>
#include <span>

#include "decode/options.hpp"
#include "decode/request.hpp"
#include "llm/tokenizer.hpp"

namespace decode {

/// Prints the answers in the order of their prompts. The first unfinished one streams, while those
/// behind it are being computed too.
class report {
 public:
  report(const options& chosen, const llm::tokenizer& tokenizer, std::span<const request> requests)
      : options_(&chosen), tokenizer_(&tokenizer), requests_(requests) {}

  /// Prints what is new.
  void update();
  void finish(const kvcache::cache_statistics& statistics, std::span<const kvcache::tier_statistics> tiers) const;

 private:
  [[nodiscard]] std::string text_of(std::span<const kvcache::token_id> tokens) const;
  void stream(const request& current);
  void print_swept(const request& done) const;
  void print_json(const request& done) const;

  const options* options_;
  const llm::tokenizer* tokenizer_;
  std::span<const request> requests_;
  std::size_t current_ = 0;
  std::size_t printed_tokens_ = 0;
};

}  // namespace decode
