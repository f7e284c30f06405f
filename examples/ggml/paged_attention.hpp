#pragma once

#include <ggml.h>

#include <deque>
#include <exception>
#include <kvcache/kvcache.hpp>
#include <span>
#include <utility>

/// A cache's `write` and `attend` as one operator of a ggml graph, on the threads that compute the graph.
template <class Cache>
class paged_attention {
 public:
  paged_attention(Cache& cache, int threads) : cache_(cache), team_(threads) {}

  /// Adds a node, in place of ggml_flash_attn_ext and the copies into ggml's cache. The tensors are f32,
  /// with the dimensions (channel, head, token) and any strides between heads and tokens; so is the result.
  ggml_tensor* node(ggml_context* context, int layer, ggml_tensor* queries, ggml_tensor* keys, ggml_tensor* values) {
    while (std::ssize(layers_) <= layer) layers_.push_back({this, static_cast<int>(layers_.size())});
    ggml_tensor* inputs[] = {queries, keys, values};
    return ggml_custom_4d(context, GGML_TYPE_F32, values->ne[0], queries->ne[1], queries->ne[2], 1, inputs, 3, compute,
                          GGML_N_TASKS_MAX, &layers_.at(static_cast<std::size_t>(layer)));
  }

  /// Runs a step on the reserved tokens. `compute_graph` calls ggml.
  void step(const auto& compute_graph) {
    batch_ = cache_.prepare();
    compute_graph();
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  struct layer_node {
    paged_attention* owner;
    int index;
  };

  static kvcache::output_tensor tensor_of(const ggml_tensor* tensor) {
    if (tensor->type != GGML_TYPE_F32 || tensor->nb[0] != sizeof(float))
      throw kvcache::usage_error("paged_attention takes f32 tensors whose channels are packed");
    const auto floats = [](std::size_t bytes) { return static_cast<std::int64_t>(bytes / sizeof(float)); };
    return {std::span(static_cast<float*>(tensor->data), ggml_nbytes(tensor) / sizeof(float)),
            {.token = floats(tensor->nb[2]), .head = floats(tensor->nb[1])}};
  }

  /// ggml calls this on each of its threads.
  static void compute(ggml_tensor* output, int /*thread*/, int threads, void* data) noexcept {
    const layer_node& node = *static_cast<layer_node*>(data);
    paged_attention& self = *node.owner;
    try {
      self.team_.run(threads, [&] {
        const auto layer = self.cache_.view().layer(node.index);
        kvcache::write(self.cpu_, layer, self.batch_, tensor_of(output->src[1]), tensor_of(output->src[2]));
        kvcache::attend(self.cpu_, layer, self.batch_, tensor_of(output->src[0]), tensor_of(output));
      });
    } catch (...) {  // It cannot pass through ggml, which is C.
      self.error_ = std::current_exception();
    }
  }

  Cache& cache_;
  kvcache::thread_team team_;
  kvcache::cpu_context cpu_{team_};
  kvcache::batch_view batch_;
  std::deque<layer_node> layers_;
  std::exception_ptr error_;
};
