#pragma once

#include <kvcache/manager/manager.hpp>

#include "policies/named_order.hpp"
#include "replay/in_turn.hpp"

namespace replay {

using named_manager = kvcache::manager<policies::named_order>;

[[nodiscard]] inline named_manager make_manager(const pool_choice& pool, int sequences, int longest = 0) {
  return named_manager({.model = {.layers = 1},
                        .blocks = pool.blocks,
                        .block_size = pool.block_size,
                        .limits = {.sequences = sequences, .tokens = longest}},
                       policies::named_order(pool.eviction));
}

}  // namespace replay
