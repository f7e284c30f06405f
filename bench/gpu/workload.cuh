#pragma once

#include <algorithm>
#include <kvcache/cuda.cuh>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "../shuffled_allocator.hpp"
#include "support.cuh"

template <class Storage, class Table>
inline constexpr int kvcache::detail::cuda::only_width<kvcache::layer_view<Storage, Table>> = 128;

namespace bench {

struct batch_shape {
  kvcache::model_shape model;
  std::vector<int> lengths;
  int tokens;  ///< The last of each sequence, which are in the batch.
  kvcache::selective_reading reading{};
};

/// A cache whose every layer holds random sequences in shuffled blocks, and a batch over them. It has as many layers
/// as fill `rotation_bytes`, up to 128, so that a layer has left the L2 cache when its turn comes again.
template <class Storage>
class workload {
  using cache_type = kvcache::cache<Storage, kvcache::lru, kvcache::cuda_backend, shuffled_allocator>;

 public:
  workload(kvcache::cuda_context& gpu, const batch_shape& shape, std::int64_t rotation_bytes)
      : gpu_(gpu),
        cache_(config_for(shape, rotation_bytes)),
        inputs_(noise<kvcache::half>(
            total(shape) * shape.model.kv_heads * (layer(0).first.width + layer(0).second.width), 1, gpu.stream())) {
    std::vector<kvcache::token_id> tokens(static_cast<std::size_t>(std::ranges::max(shape.lengths)));
    const auto context_of = [&](int length) {
      return std::span(tokens).first(static_cast<std::size_t>(length - shape.tokens));
    };
    std::vector<kvcache::sequence_id> ids;
    ids.reserve(shape.lengths.size());
    for (const int length : shape.lengths) ids.push_back(cache_.admit(context_of(length)).value().id);
    write_step();
    for (std::size_t row = 0; row < ids.size(); ++row) {
      ++tokens[0];  // so that they share no block
      cache_.commit(ids[row], context_of(shape.lengths[row]));
      if (!cache_.reserve(ids[row], static_cast<std::size_t>(shape.tokens)))
        throw std::logic_error("the pool is too small");
    }
    write_step();
  }

  [[nodiscard]] const cache_type& cache() const { return cache_; }
  [[nodiscard]] const kvcache::batch_view& batch() const { return batch_; }
  [[nodiscard]] int layers() const { return cache_.view().layers(); }
  [[nodiscard]] auto layer(int index) const { return cache_.view().layer(index); }
  /// What one token takes in one layer.
  [[nodiscard]] double token_bytes() const {
    return static_cast<double>(cache_.block_bytes()) / layers() / layer(0).block_size;
  }

  /// What `attend` must read of one layer for each token that it holds, summaries included.
  [[nodiscard]] double read_bytes() const {
    const auto view = layer(0);
    if (view.summaries.empty()) return token_bytes();
    return token_bytes() * view.summaries.reading.share +
           static_cast<double>(view.summaries.bytes) * view.kv_heads / kvcache::summary_tokens;
  }

  [[nodiscard]] std::span<kvcache::half> first_inputs() const { return inputs_.span(); }
  [[nodiscard]] std::span<kvcache::half> second_inputs() const {
    const auto view = layer(0);
    return inputs_.span().last(static_cast<std::size_t>(batch_.tokens() * view.kv_heads * view.second.width));
  }
  void write(int index) const { kvcache::write(gpu_, layer(index), batch_, first_inputs(), second_inputs()); }
  /// Gives the batch's tokens wrong keys and values, until the next `write`.
  void spoil(int index) const {
    kvcache::write(gpu_, layer(index), batch_, first_inputs().subspan(8), first_inputs().subspan(16));
  }

  [[nodiscard]] static std::int64_t total(const batch_shape& shape) {
    return std::reduce(shape.lengths.begin(), shape.lengths.end(), std::int64_t{0});
  }

 private:
  [[nodiscard]] static kvcache::cache_config config_for(const batch_shape& shape, std::int64_t rotation_bytes) {
    kvcache::cache_config config{
        .model = shape.model,
        .limits = {.sequences = static_cast<int>(shape.lengths.size()), .tokens = std::ranges::max(shape.lengths)},
        .reading = shape.reading};
    const kvcache::detail::pool_layout<Storage> layout(kvcache::layer_groups(shape.model).places().first(1), 0,
                                                       config.layout);
    const std::int64_t blocks = total(shape) / layout.block_size() + std::ssize(shape.lengths);
    const std::int64_t layer_bytes =
        blocks * static_cast<std::int64_t>(layout.block_bytes() + layout.summary_bytes(shape.reading));
    config.model.layers = static_cast<int>(std::clamp<std::int64_t>(rotation_bytes / layer_bytes + 1, 2, 128));
    config.pool_bytes = static_cast<std::size_t>((1 + layout.staging_parts()) * config.model.layers * layer_bytes);
    return config;
  }

  void write_step() {
    batch_ = cache_.prepare(gpu_.stream());
    for (int index = 0; index < layers(); ++index) write(index);
    gpu_.synchronize();
  }

  kvcache::cuda_context& gpu_;
  cache_type cache_;
  device_array<kvcache::half> inputs_;
  kvcache::batch_view batch_;
};

}  // namespace bench
