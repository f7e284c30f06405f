// Runs prompts and decode steps through a ggml graph that has both the paged attention and ggml's own,
// and compares them.

#include <ggml-cpu.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <memory>
#include <random>
#include <vector>

#include "paged_attention.hpp"

namespace {

constexpr int threads = 2;
constexpr std::int64_t query_heads = 8;
constexpr std::int64_t kv_heads = 2;
constexpr std::int64_t head_size = 64;
constexpr std::int64_t hidden_size = 96;
constexpr std::int64_t projected_size = (query_heads + 2 * kv_heads) * head_size;
constexpr int layers = 2;

using context_ptr = std::unique_ptr<ggml_context, decltype(&ggml_free)>;
context_ptr make_context() {
  return {ggml_init({.mem_size = 256 << 20, .mem_buffer = nullptr, .no_alloc = false}), ggml_free};
}

std::span<float> floats_of(const ggml_tensor* tensor) {
  return {static_cast<float*>(tensor->data), static_cast<std::size_t>(ggml_nelements(tensor))};
}

ggml_tensor* noise(ggml_context* context, std::int64_t columns, std::int64_t rows, float deviation) {
  static std::mt19937 random(1);
  std::normal_distribution<float> normal(0, deviation);
  ggml_tensor* tensor = ggml_new_tensor_2d(context, GGML_TYPE_F32, columns, rows);
  for (float& value : floats_of(tensor)) value = normal(random);
  return tensor;
}

/// Some heads of a fused projection, without a copy.
ggml_tensor* heads_of(ggml_context* context, ggml_tensor* projected, std::int64_t first, std::int64_t heads) {
  constexpr std::size_t head_bytes = head_size * sizeof(float);
  return ggml_view_3d(context, projected, head_size, heads, projected->ne[1], head_bytes, projected->nb[1],
                      static_cast<std::size_t>(first) * head_bytes);
}

/// ggml's attention for the last `count` tokens of one sequence, given all of its inputs.
ggml_tensor* own_attention(ggml_context* context, ggml_tensor* weights, ggml_tensor* inputs, std::int64_t count) {
  const std::int64_t length = inputs->ne[1];
  ggml_tensor* mask = ggml_new_tensor_2d(context, GGML_TYPE_F32, length, count);
  for (std::int64_t i = 0; i < length * count; ++i)
    floats_of(mask)[static_cast<std::size_t>(i)] = i % length <= length - count + i / length ? 0 : -INFINITY;
  ggml_tensor* projected = ggml_mul_mat(context, weights, inputs);
  ggml_tensor* newest = ggml_view_2d(context, projected, projected_size, count, projected->nb[1],
                                     static_cast<std::size_t>(length - count) * projected->nb[1]);
  const auto by_head = [&](ggml_tensor* tensor) { return ggml_permute(context, tensor, 0, 2, 1, 3); };
  return ggml_flash_attn_ext(context, by_head(heads_of(context, newest, 0, query_heads)),
                             by_head(heads_of(context, projected, query_heads, kv_heads)),
                             by_head(heads_of(context, projected, query_heads + kv_heads, kv_heads)),
                             ggml_cast(context, mask, GGML_TYPE_F16), 1 / std::sqrt(float{head_size}), 0, 0);
}

/// The largest relative error of any sequence, layer and step.
template <class Format>
double largest_error() {
  const context_ptr model = make_context();
  std::vector<ggml_tensor*> weights(layers);
  for (ggml_tensor*& layer : weights) layer = noise(model.get(), hidden_size, projected_size, 0.1F);
  const std::vector<ggml_tensor*> texts{noise(model.get(), hidden_size, 700, 1),
                                        noise(model.get(), hidden_size, 700, 1)};

  kvcache::cache<kvcache::kv<Format>> cache(
      {.model = {.layers = layers, .query_heads = query_heads, .kv_heads = kv_heads, .head_size = head_size},
       .pool_bytes = 8 << 20});
  paged_attention attention(cache, threads);
  const std::vector ids{cache.admit({}, {.salt = "a"}).value().id, cache.admit({}, {.salt = "b"}).value().id};

  double largest = 0;
  for (const auto& counts : {std::vector{600, 5}, {1, 40}, {1, 1}, {3, 1}}) {
    const context_ptr owner = make_context();
    ggml_context* context = owner.get();
    const auto tokens_of = [&](std::size_t row, std::size_t first, std::int64_t count) {
      return ggml_view_2d(context, texts[row], hidden_size, count, texts[row]->nb[1], first * texts[row]->nb[1]);
    };
    for (const std::size_t row : {0U, 1U}) {
      if (!cache.reserve(ids[row], static_cast<std::size_t>(counts[row]))) throw std::runtime_error("the pool is full");
    }
    ggml_tensor* batch = ggml_concat(context, tokens_of(0, cache.length(ids[0]), counts[0]),
                                     tokens_of(1, cache.length(ids[1]), counts[1]), 1);

    ggml_cgraph* graph = ggml_new_graph(context);
    std::vector<std::pair<ggml_tensor*, ggml_tensor*>> results;
    for (int layer = 0; layer < layers; ++layer) {
      ggml_tensor* projection = weights[static_cast<std::size_t>(layer)];
      ggml_tensor* projected = ggml_mul_mat(context, projection, batch);
      ggml_tensor* ours = attention.node(context, layer, heads_of(context, projected, 0, query_heads),
                                         heads_of(context, projected, query_heads, kv_heads),
                                         heads_of(context, projected, query_heads + kv_heads, kv_heads));
      const auto theirs = [&](std::size_t row) {
        const auto length = static_cast<std::int64_t>(cache.length(ids[row])) + counts[row];
        return own_attention(context, projection, tokens_of(row, 0, length), counts[row]);
      };
      results.emplace_back(ours, ggml_concat(context, theirs(0), theirs(1), 2));
      ggml_build_forward_expand(graph, results.back().first);
      ggml_build_forward_expand(graph, results.back().second);
    }
    attention.step([&] {
      if (ggml_graph_compute_with_ctx(context, graph, threads) != GGML_STATUS_SUCCESS)
        throw std::runtime_error("ggml failed");
    });
    for (const std::size_t row : {0U, 1U})
      cache.commit(ids[row], std::vector<kvcache::token_id>(static_cast<std::size_t>(counts[row])));

    for (const auto& [ours, theirs] : results) {
      double error = 0;
      double size = 0;
      for (std::size_t i = 0; i < floats_of(ours).size(); ++i) {
        error += std::pow(floats_of(ours)[i] - floats_of(theirs)[i], 2);
        size += std::pow(floats_of(theirs)[i], 2);
      }
      largest = std::max(largest, std::isnan(error) ? HUGE_VAL : std::sqrt(error / size));
    }
  }
  return largest;
}

template <class Format>
bool agrees(const char* name, double limit) {
  const double error = largest_error<Format>();
  std::cout << name << " storage differs from ggml's f32 attention by " << error << " (limit " << limit << ")\n";
  return error < limit;
}

}  // namespace

int main() { return agrees<kvcache::f32>("f32", 1e-5) && agrees<kvcache::int8>("int8", 2e-2) ? 0 : 1; }
