#pragma once

#include <kvcache/eviction/any_eviction.hpp>
#include <kvcache/manager/manager.hpp>

#include "replay/in_turn.hpp"

namespace replay {

using named_manager = kvcache::manager<kvcache::any_eviction>;

[[nodiscard]] inline named_manager make_manager(const pool_choice& pool, int sequences, int longest = 0) {
  return named_manager({.model = {.layers = 1},
                        .blocks = pool.blocks,
                        .block_size = pool.block_size,
                        .limits = {.sequences = sequences, .tokens = longest}},
                       kvcache::any_eviction(pool.eviction));
}

}  // namespace replay
