#pragma once

// Makes the pool types that an `any_cache` chooses from. Each compiles its kernels, which takes a while, so include
// this in one file only, or in one for each back end. For CUDA, include cuda.cuh there too.

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "kvcache/any_cache.hpp"
#include "kvcache/kvcache.hpp"

namespace kvcache {
namespace detail {

template <class Storage, class Backend>
class typed_pool final : public pool_interface {
  static constexpr bool is_on_host = Backend::space == memory_space::host;

 public:
  typed_pool(const manager<any_eviction>& driver, const pool_config& config) : pool_(driver, config) {}

  [[nodiscard]] static std::unique_ptr<pool_interface> make(const manager<any_eviction>& driver,
                                                            const pool_config& config) {
    return std::make_unique<typed_pool>(driver, config);
  }
  [[nodiscard]] static std::size_t block_bytes_for(const cache_config& config, const any_eviction& eviction) {
    const layer_groups groups(config.model, 0, layers_apart(eviction));
    return layout_on<Storage, Backend>(groups.places(), config.block_size, config.layout).block_bytes();
  }

  [[nodiscard]] std::size_t block_bytes() const noexcept override { return pool_.block_bytes(); }
  [[nodiscard]] pool_description describe() override { return pool_.describe(); }
  [[nodiscard]] int layers() const noexcept override { return pool_.view().layers(); }
  [[nodiscard]] any_layer layer(int index) const override {
    const auto view = pool_.view().layer(index);
    return {this,
            index,
            view.first.width,
            view.second.width,
            view.block_size,
            view.query_heads,
            view.kv_heads,
            view.window,
            view.chunk,
            view.group,
            view.space,
            view.is_shared,
            Storage::is_latent,
            {view.index.width, view.index.tokens, view.index.format},
            {this, index, false, view.recurrent.rows, view.recurrent.row_bytes},
            {this, index, true, view.convolution.rows, view.convolution.row_bytes},
            view.summaries};
  }

  void check(CUstream_st* stream) override {
    if constexpr (is_on_host) {
      require(stream == nullptr, "a cache on the CPU takes no stream");
    } else {
      pool_.check(stream);
    }
  }
  batch_view apply(const step_plan& plan, [[maybe_unused]] CUstream_st* stream) override {
    if constexpr (is_on_host) {
      return pool_.apply(plan);
    } else {
      return pool_.apply(plan, stream);
    }
  }
  [[nodiscard]] batch_view padded([[maybe_unused]] int rows, [[maybe_unused]] std::int64_t tokens) const override {
    if constexpr (is_on_host) {
      fail("padded_batch is for CUDA graphs, and this cache is on the CPU");
    } else {
      return pool_.backend().padded(rows, tokens);
    }
  }
  bool fetch_mass() override { return pool_.backend().fetch_mass(); }
  std::span<const float> take_mass() override { return pool_.backend().take_mass(); }

  void write(any_context context, int layer, const batch_view& batch, input_tensor first,
             input_tensor second) const override {
    using kvcache::write;  // and not this member, so that the CUDA kernels are found wherever they are declared
    write(own(context), pool_.view().layer(layer), batch, first, second);
  }
  void attend(any_context context, int layer, const batch_view& batch, input_tensor queries, output_tensor output,
              const attend_options& options) const override {
    using kvcache::attend;
    attend(own(context), pool_.view().layer(layer), batch, queries, output, options);
  }
  void gather(any_context context, int layer, std::int32_t table_row, position_range positions, output_tensor first,
              output_tensor second) const override {
    using kvcache::gather;
    gather(own(context), pool_.view().layer(layer), table_row, positions, first, second);
  }
  void write_index(any_context context, int layer, const batch_view& batch, input_tensor rows) const override {
    using kvcache::write_index;
    write_index(own(context), pool_.view().layer(layer), batch, rows);
  }
  void gather_index(any_context context, int layer, std::int32_t table_row, position_range entries,
                    output_tensor rows) const override {
    using kvcache::gather_index;
    gather_index(own(context), pool_.view().layer(layer), table_row, entries, rows);
  }
  void read_state(any_context context, const any_state& state, const batch_view& batch,
                  std::span<std::byte> states) const override {
    using kvcache::read_state;
    read_state(own(context), view_of(state), batch, states);
  }
  void write_state(any_context context, const any_state& state, const batch_view& batch,
                   std::span<const std::byte> states, int back) const override {
    using kvcache::write_state;
    write_state(own(context), view_of(state), batch, states, back);
  }
  void move_drafts(any_context context, int layer, const draft_path& path) const override {
    using kvcache::move_drafts;
    move_drafts(own(context), pool_.view().layer(layer), path);
  }

 private:
  [[nodiscard]] state_view view_of(const any_state& state) const {
    const auto layer = pool_.view().layer(state.layer);
    return state.is_convolution ? layer.convolution : layer.recurrent;
  }

  [[nodiscard]] static auto& own(any_context context) {
    if constexpr (is_on_host) {
      if (context.cpu == nullptr) fail("a cache on the CPU needs a cpu_context");
      return *context.cpu;
    } else {
      if (context.cuda == nullptr) fail("a cache on CUDA needs a cuda_context");
      return *context.cuda;
    }
  }

  kv_pool<Storage, Backend> pool_;
};

}  // namespace detail

/// The back end's name is "cpu" or "cuda", by its memory.
template <storage_policy Storage, mass_backend Backend = cpu_backend>
[[nodiscard]] pool_type pool_type_of(std::string name) {
  using pool = detail::typed_pool<Storage, Backend>;
  return {std::move(name), Backend::space == memory_space::host ? "cpu" : "cuda", pool::block_bytes_for,
          detail::size_manager<Storage, Backend>, pool::make};
}

/// Each of the library's formats, for keys and values alike: f32, f16, bf16, int8, fp8-e4m3, fp8-e5m2 and int4.
template <mass_backend Backend = cpu_backend>
[[nodiscard]] std::vector<pool_type> standard_pools() {
  std::vector<pool_type> types;
  for_each_format([&]<class Format>(std::string_view name, Format /*format*/) {
    types.push_back(pool_type_of<kv<Format>, Backend>(std::string(name)));
  });
  return types;
}

/// The same for latent attention, with names such as latent-f16.
template <mass_backend Backend = cpu_backend>
[[nodiscard]] std::vector<pool_type> latent_pools() {
  std::vector<pool_type> types;
  for_each_format([&]<class Format>(std::string_view name, Format /*format*/) {
    types.push_back(pool_type_of<latent<Format>, Backend>("latent-" + std::string(name)));
  });
  return types;
}

}  // namespace kvcache
