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

/// Runs a request as an engine does: the prompt in chunks, and then the answer a token at a time. Returns its hit.
std::size_t serve(auto& manager, const tokens& prompt, std::size_t chunk, const tokens& answer = {}) {
  const kvcache::admission admitted = manager.admit(prompt, {.chunk = chunk, .is_deferred = true}).value();
  const tokens all = joined(prompt, answer);
  for (std::size_t done = admitted.cached_tokens; done < all.size(); done = manager.length(admitted.id)) {
    const auto next = std::span(all).subspan(done, done < prompt.size() ? std::min(chunk, prompt.size() - done) : 1);
    if (!manager.reserve(admitted.id, next.size())) FAIL("no room at " << done);
    manager.prepare();
    manager.commit(admitted.id, next);
  }
  manager.release(admitted.id);
  return admitted.cached_tokens;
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
