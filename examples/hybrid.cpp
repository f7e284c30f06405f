// A model with a recurrent layer: its state is cached at checkpoints, and rejected drafts are taken back.

#include <cstdint>
#include <iostream>
#include <kvcache/kvcache.hpp>
#include <span>
#include <vector>

namespace {

using hybrid_cache = kvcache::cache<kvcache::kv<kvcache::f16>>;

/// Runs one sequence's reserved tokens through both layers, and returns the state after the last. The recurrent layer
/// here only adds its tokens up.
float run_step(hybrid_cache& cache, kvcache::cpu_context& cpu, std::span<const kvcache::token_id> tokens) {
  const kvcache::batch_view batch = cache.prepare();
  const std::vector<float> keys(tokens.size() * 64, 0.1F);
  kvcache::write(cpu, cache.view().layer(0), batch, keys, keys);

  const kvcache::state_view recurrent = cache.view().layer(1).recurrent;
  float sum = 0;
  const auto state = std::as_writable_bytes(std::span(&sum, 1));
  kvcache::read_state(cpu, recurrent, batch, state);
  for (int back = static_cast<int>(tokens.size()); const kvcache::token_id token : tokens) {
    sum += static_cast<float>(token);
    kvcache::write_state(cpu, recurrent, batch, state, --back);  // only the states that a row keeps are stored
  }
  return sum;
}

/// Reads a prompt in steps that end where the cache wants a checkpoint.
kvcache::sequence_id prefill(hybrid_cache& cache, kvcache::cpu_context& cpu,
                             std::span<const kvcache::token_id> prompt) {
  const kvcache::admission admitted = cache.admit(prompt, {.is_deferred = true}).value();
  float state = 0;
  for (auto rest = prompt.subspan(admitted.cached_tokens); !rest.empty();) {
    const auto chunk = rest.first(cache.next_chunk(admitted.id, 512));
    if (!cache.reserve(admitted.id, chunk.size())) break;
    state = run_step(cache, cpu, chunk);
    cache.commit(admitted.id, chunk);
    rest = rest.subspan(chunk.size());
  }
  std::cout << admitted.cached_tokens << " tokens were cached, and the state is " << state << '\n';
  return admitted.id;
}

}  // namespace

int main() {
  const kvcache::model_shape model{.layer_specs = {
                                       {.query_heads = 4, .kv_heads = 1, .head_size = 64},
                                       {.recurrent = {.rows = 1, .row_bytes = sizeof(float)}},
                                   }};
  hybrid_cache cache({.model = model, .pool_bytes = 1 << 20});
  kvcache::cpu_context cpu(1);

  const std::vector<kvcache::token_id> prompt(100, 1);
  cache.release(prefill(cache, cpu, prompt));
  const kvcache::sequence_id id = prefill(cache, cpu, prompt);  // goes on from the checkpoint at 96

  // A tree of drafts would take `reserve_drafts(id, parents)` and `accept(cpu, id, path)`. Of this chain, one is right.
  const std::vector<kvcache::token_id> drafts{10, 20, 30};
  if (!cache.reserve_drafts(id, drafts.size())) return 1;
  run_step(cache, cpu, drafts);
  cache.truncate(id, prompt.size() + 1);
  cache.commit(id, std::span(drafts).first(1));

  const std::vector<kvcache::token_id> next{5};
  if (!cache.reserve(id, 1)) return 1;
  std::cout << "after one draft and one token, it is " << run_step(cache, cpu, next) << '\n';
}
