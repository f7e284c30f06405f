#pragma once

#include <cstddef>
#include <kvcache/core/ids.hpp>
#include <kvcache/core/model_shape.hpp>
#include <kvcache/core/rope.hpp>
#include <vector>

#include "llm/model_files.hpp"

namespace llm {

struct llama_config {
  kvcache::model_shape attention;
  kvcache::rope rope;
  std::size_t hidden_size;
  std::size_t intermediate_size;
  std::size_t vocabulary;
  std::size_t longest_context;
  double norm_epsilon;
  bool ties_embeddings;
  std::vector<kvcache::token_id> stop_tokens;
};

/// Reads config.json and generation_config.json, and refuses a model that `llama` would get wrong.
[[nodiscard]] llama_config read_config(const model_files& files);

}  // namespace llm
