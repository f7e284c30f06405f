// Tensor and pipeline parallelism: one manager drives two pools, and together they give the bits of one cache.

#include <algorithm>
#include <cmath>
#include <iostream>
#include <kvcache/kvcache.hpp>
#include <numeric>
#include <span>
#include <vector>

namespace {

using storage = kvcache::kv<kvcache::f16>;
using tensor = std::vector<float>;  // [token][head][channel]

constexpr int layers = 4;
constexpr int heads = 4;
constexpr int head_size = 64;
constexpr int tokens = 100;
constexpr kvcache::tensor_strides strides{.token = std::int64_t{heads} * head_size};

/// Runs some of a layer's heads, from `first_head` on. One tensor stands in for the queries, the keys and the values.
void run(kvcache::cpu_context& cpu, const auto& layer, const kvcache::batch_view& batch, int first_head,
         const tensor& input, tensor& output) {
  const auto first = static_cast<std::size_t>(first_head) * head_size;
  const kvcache::input_tensor own{std::span(input).subspan(first), strides};
  kvcache::write(cpu, layer, batch, own, own);
  kvcache::attend(cpu, layer, batch, own, {std::span(output).subspan(first), strides});
}

}  // namespace

int main() {
  const kvcache::cache_config config{
      .model = {.layers = layers, .query_heads = heads, .kv_heads = heads, .head_size = head_size, .windows = {32, 0}},
      .pool_bytes = 4 << 20};
  std::vector<kvcache::token_id> prompt(tokens);
  std::iota(prompt.begin(), prompt.end(), 0);
  tensor embeddings(std::size_t{tokens} * heads * head_size);
  std::generate(embeddings.begin(), embeddings.end(), [angle = 0.0F]() mutable { return std::sin(angle += 0.7F); });
  kvcache::cpu_context cpu;

  // Each layer's output is the next one's input.
  const auto forward = [&](const auto& run_layer) {
    tensor input = embeddings;
    tensor output(input.size());
    for (int index = 0; index < layers; ++index, input.swap(output)) run_layer(index, input, output);
    return input;
  };

  kvcache::cache<storage> cache(config);
  const kvcache::sequence_id id = cache.admit(prompt).value().id;
  const kvcache::batch_view batch = cache.prepare();
  const tensor expected = forward([&](int index, const tensor& input, tensor& output) {
    run(cpu, cache.view().layer(index), batch, 0, input, output);
  });
  cache.commit(id, prompt);

  // Each pool could have its own back end and device.
  using pool = kvcache::kv_pool<storage>;
  kvcache::manager<> manager(pool::manager_config_for(config));
  pool left(manager, {.shard = 0, .shards = 2});  // either by heads
  pool right(manager, {.shard = 1, .shards = 2});
  pool early(manager, {.first_layer = 0, .layers = 2});  // or by layers
  pool late(manager, {.first_layer = 2, .layers = 2});

  const kvcache::sequence_id sharded = manager.admit(prompt).value().id;
  const kvcache::step_plan& plan = manager.prepare();
  const kvcache::batch_view batches[] = {left.apply(plan), right.apply(plan), early.apply(plan), late.apply(plan)};
  const tensor by_heads = forward([&](int index, const tensor& input, tensor& output) {
    run(cpu, left.view().layer(index), batches[0], 0, input, output);
    run(cpu, right.view().layer(index), batches[1], heads / 2, input, output);
  });
  const tensor by_layers = forward([&](int index, const tensor& input, tensor& output) {
    run(cpu, (index < 2 ? early : late).view().layer(index % 2), batches[2 + index / 2], 0, input, output);
  });
  manager.commit(sharded, prompt);

  std::cout << "a block takes " << cache.block_bytes() << " bytes in one cache, " << left.block_bytes()
            << " in half the heads, and " << early.block_bytes() << " in half the layers\n"
            << "half the heads each: " << (by_heads == expected ? "equal" : "different") << '\n'
            << "half the layers each: " << (by_layers == expected ? "equal" : "different") << '\n';
  return by_heads == expected && by_layers == expected ? 0 : 1;
}
