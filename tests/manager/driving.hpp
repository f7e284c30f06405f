#pragma once

#include <kvcache/eviction/sink_window.hpp>
#include <kvcache/manager/manager.hpp>

#include "support/checks.hpp"

namespace test {

/// Blocks of 4 tokens.
inline kvcache::manager_config pool_of(std::size_t blocks, const std::vector<int>& windows = {}, int rewind = 0) {
  return {.model = {.layers = 2, .windows = windows},
          .blocks = blocks,
          .block_size = 4,
          .limits = {.sequences = 8, .rewind = rewind}};
}

/// Admits, computes and commits a prompt.
kvcache::sequence_id start(auto& manager, const tokens& prompt, const kvcache::request_options& options = {}) {
  const kvcache::admission admitted = manager.admit(prompt, options).value();
  manager.prepare();
  manager.commit(admitted.id, std::span(prompt).subspan(admitted.cached_tokens));
  return admitted.id;
}

void feed(auto& manager, kvcache::sequence_id id, const tokens& more) {
  REQUIRE(manager.reserve(id, more.size()));
  manager.prepare();
  manager.commit(id, more);
}

/// Leaves a prompt idle in the cache.
void remember(auto& manager, const tokens& prompt, const kvcache::request_options& options = {}) {
  manager.release(start(manager, prompt, options));
}

/// How much of `prefix` a longer prompt would reuse.
std::size_t cached(const auto& manager, const tokens& prefix, const kvcache::request_options& options = {}) {
  return manager.probe(joined(prefix, {-1}), options);
}

}  // namespace test
