#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "decode/engine.hpp"
#include "decode/job.hpp"
#include "decode/stores.hpp"

namespace decode {

/// Answers the requests with the cache that the options name.
void serve(const job& work, const std::vector<kvcache::pool_type>& pools, auto& attention) {
  const auto pool_bytes = bytes_of(work.chosen.pool_mib);
  const kvcache::sequence_limits limits{.sequences = static_cast<int>(std::min<std::size_t>(work.requests.size(), 256)),
                                        .rewind = 0};
  kvcache::any_cache cache(
      pools, work.chosen.eviction.with(work.chosen.storage, work.chosen.backend, work.model.config().longest_context),
      {.model = work.model.config().attention,
       .pool_bytes = pool_bytes,
       .block_size = work.chosen.eviction.block_size_for(work.chosen.storage, work.chosen.backend == "cpu"),
       .limits = limits,
       .reading = work.chosen.reading,
       .slow_memory = {bytes_of(work.chosen.slow_mib), work.chosen.slow_dir}});

  std::optional<kvcache::tiers> tiers;
  if (work.chosen.has_tiers()) {
    tiers.emplace(cache, kvcache::tiers_config{.identity = {work.identity}});
    add_stores(*tiers, work.chosen, attention.host_memory(bytes_of(work.chosen.host_mib)));
  }

  for (request& next : work.requests) {
    if (!cache.fits(next.prompt_size, work.chosen.chunk)) {
      throw std::runtime_error("a prompt of " + std::to_string(next.prompt_size) +
                               " tokens can never fit in the pool's " + std::to_string(cache.statistics().blocks) +
                               " blocks of " + std::to_string(cache.view().layer(0).block_size) +
                               " tokens: raise --pool-mib");
    }
    next.arrival = request::clock::now();
  }
  for (engine loop(cache, tiers ? &*tiers : nullptr, attention, work.model, work.chosen, work.requests);
       !loop.is_done();) {
    loop.step();
    work.output.update();
  }
  if (tiers) tiers->wait();
  work.output.finish(cache.statistics(), tiers ? tiers->statistics() : std::vector<kvcache::tier_statistics>());
}

}  // namespace decode
