#pragma once

// From the names of policies, given at run time, to a cache type.

#include <stdexcept>
#include <string>
#include <utility>

#include "decode/engine.hpp"
#include "decode/job.hpp"

namespace decode {

template <class Format, class Eviction, class Attention>
void run_with(const job& work, Attention& attention, Eviction eviction) {
  const auto pool_bytes = static_cast<std::size_t>(work.chosen.pool_mib * (1U << 20U));
  kvcache::cache<kvcache::kv<Format>, Eviction, typename Attention::backend> cache(
      {.model = work.model.config().attention, .pool_bytes = pool_bytes}, std::move(eviction));

  for (request& next : work.requests) {
    if (!cache.fits(next.prompt_size, work.chosen.chunk)) {
      throw std::runtime_error("a prompt of " + std::to_string(next.prompt_size) +
                               " tokens can never fit in the pool's " + std::to_string(cache.statistics().blocks) +
                               " blocks of " + std::to_string(cache.view().layer(0).block_size) +
                               " tokens: raise --pool-mib");
    }
    next.arrival = request::clock::now();
  }
  for (engine loop(cache, attention, work.model, work.chosen, work.requests); !loop.is_done();) {
    loop.step();
    work.output.update();
  }
  work.output.finish(cache.statistics());
}

template <class Format, class Attention>
void choose_eviction(const job& work, Attention& attention) {
  const options& chosen = work.chosen;
  if (chosen.eviction == "lru") run_with<Format>(work, attention, kvcache::lru());
  if (chosen.eviction == "lfu") run_with<Format>(work, attention, kvcache::lfu());
  if (chosen.eviction == "fifo") run_with<Format>(work, attention, kvcache::fifo());
  if (chosen.streams())
    run_with<Format>(work, attention,
                     kvcache::sink_window<>({.sinks = chosen.sinks, .window = chosen.budget - chosen.sinks}));
}

template <class Attention>
void choose_storage(const job& work, Attention& attention) {
  if (work.chosen.storage == "f32") choose_eviction<kvcache::f32>(work, attention);
  if (work.chosen.storage == "f16") choose_eviction<kvcache::f16>(work, attention);
  if (work.chosen.storage == "bf16") choose_eviction<kvcache::bf16>(work, attention);
  if (work.chosen.storage == "int8") choose_eviction<kvcache::int8>(work, attention);
}

}  // namespace decode
