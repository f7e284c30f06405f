#pragma once

#include <kvcache/eviction/any_eviction.hpp>
#include <kvcache/manager/manager.hpp>
#include <stdexcept>
#include <string>
#include <utility>

#include "replay/in_turn.hpp"

namespace replay {

using named_manager = kvcache::manager<kvcache::any_eviction>;

[[nodiscard]] inline named_manager make_manager(const pool_choice& pool, int sequences, int longest = 0) {
  const hosted_model& model = pool.model;
  const std::size_t blocks = pool.blocks * model.capacity_bytes / model.block_bytes;
  if (std::cmp_less_equal(blocks, model.state_parts))
    throw std::runtime_error(std::to_string(pool.blocks) +
                             " blocks hold no sequence of the model: raise --capacity-blocks");
  return named_manager({.model = model.shape,
                        .blocks = blocks,
                        .block_size = pool.block_size,
                        .limits = {.sequences = sequences, .tokens = longest},
                        .prompts = {.checkpoint_spacing = pool.checkpoint_spacing},
                        .state_parts = model.state_parts},
                       kvcache::any_eviction(pool.eviction));
}

}  // namespace replay
