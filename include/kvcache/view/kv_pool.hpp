#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "kvcache/eviction/budget.hpp"
#include "kvcache/storage/format_names.hpp"
#include "kvcache/table/detail/table_store.hpp"
#include "kvcache/table/flat_table.hpp"
#include "kvcache/view/backend.hpp"
#include "kvcache/view/cache_view.hpp"
#include "kvcache/view/detail/pool_description.hpp"
#include "kvcache/view/detail/pool_layout.hpp"

namespace kvcache {

class cpu_backend;

/// Which part of a model a pool holds, and in what memory. The default is all of it.
struct pool_config {
  /// For pipeline parallelism: a run of layers, which the pool's view numbers from 0. 0 layers means all the rest.
  int first_layer = 0;
  int layers = 0;
  /// For tensor parallelism: one of so many equal parts of each layer's heads, and of its states' rows. With more
  /// shards than KV heads, several shards have the same KV head. Each has the whole of an index plane.
  int shard = 0;
  int shards = 1;

  block_layout layout = block_layout::native;
  std::span<std::byte> memory{};   ///< As in `cache_config`. If it is empty, the pool allocates its own.
  std::string_view slow_folder{};  ///< As `slow_memory_config::folder`, if the manager has slow blocks.
};

namespace detail {

[[nodiscard]] inline head_shape shard_of(head_shape heads, int shards) {
  validate(heads);
  require(heads.query_heads % shards == 0 && (heads.kv_heads % shards == 0 || shards % heads.kv_heads == 0), "shards (",
          shards, ") must divide query_heads (", heads.query_heads, "), and divide or be a multiple of kv_heads (",
          heads.kv_heads, ")");
  heads.query_heads /= shards;
  heads.kv_heads = greater(heads.kv_heads / shards, 1);
  return heads;
}

[[nodiscard]] inline state_shape shard_of(state_shape state, int shards) {
  require(state.rows % shards == 0, "shards (", shards, ") must divide a state's rows (", state.rows, ")");
  return {state.rows / shards, state.row_bytes};
}

[[nodiscard]] inline std::vector<layer_place> shard_of(std::span<const layer_place> all, const pool_config& config) {
  const auto layers = static_cast<int>(all.size());
  require_between("first_layer", config.first_layer, 0, layers - 1);
  require_between("a pool's layers", config.layers, 0, layers - config.first_layer);
  require_between("shards", config.shards, 1, max_heads);
  require_between("shard", config.shard, 0, config.shards - 1);
  const auto first = all.begin() + config.first_layer;
  std::vector<layer_place> places(first, config.layers == 0 ? all.end() : first + config.layers);
  for (layer_place& place : places) {
    if (place.has_keys()) place.heads = shard_of(place.heads, config.shards);
    place.recurrent = shard_of(place.recurrent, config.shards);
    place.convolution = shard_of(place.convolution, config.shards);
    if (place.keys_from < 0) continue;
    require(place.keys_from >= config.first_layer, "a layer reads the keys of layer ", place.keys_from,
            ", which is not in this pool: first_layer is ", config.first_layer);
    place.keys_from -= config.first_layer;
  }
  return places;
}

inline void require_aligned(std::span<std::byte> memory) {
  require(reinterpret_cast<std::uintptr_t>(memory.data()) % pool_alignment == 0, "memory must be aligned to ",
          pool_alignment, " bytes");
}

template <class Storage, class Backend>
[[nodiscard]] pool_layout<Storage> layout_on(std::span<const layer_place> places, int block_size, block_layout layout,
                                             int state_parts = max_state_parts) {
  // Transposed, the keys of a small block would not fill a vector.
  const block_layout native = 0 < block_size && block_size < 16 ? block_layout::head_major : Backend::native_layout;
  return {places, block_size, layout == block_layout::native ? native : layout, state_parts};
}

/// The cast is for nvcc, which takes a constant's type for `const bool`.
template <class Backend>
concept offers_slow_memory = static_cast<bool>(Backend::has_slow_memory);

/// Throws if the plan has something that a back end would drop, unless it is a `whole_plan_backend`.
inline void require_plain(const step_plan& plan) {
  constexpr const char* needs = ", which needs a whole_plan_backend";
  require(plan.ancestors.empty(), "the plan has a tree of drafts", needs);
  require(plan.mask_positions.empty(), "the plan has bidirectional media", needs);
  require(plan.encoder_rows.empty(), "the plan has a sequence with an encoder", needs);
}

/// A back end has one array for what kernels report, and the plan says what that is.
inline void label_mass(batch_view& batch, const step_plan& plan) noexcept {
  batch.mass_groups = plan.mass_groups;
  if (plan.counts_reads) batch.block_reads = std::exchange(batch.block_mass, {});
}

/// Works out how many blocks the config's bytes hold.
template <class Storage, class Backend>
[[nodiscard]] manager_config size_manager(const cache_config& config, int layers_apart, bool interleaves) {
  const layer_groups groups(config.model, 0, layers_apart, interleaves);
  const auto layout = layout_on<Storage, Backend>(groups.places(), config.block_size, config.layout);
  const bool borrows = !config.memory.empty();
  require(borrows != (config.pool_bytes != 0), "give either pool_bytes (", config.pool_bytes, ") or memory (",
          config.memory.size(), " bytes), and not both");
  require_aligned(config.memory);
  const std::size_t bytes = borrows ? config.memory.size() : config.pool_bytes;
  const std::size_t summary_bytes = layout.summary_bytes(config.reading);
  const std::size_t block_bytes = layout.block_bytes() + (borrows ? 0 : summary_bytes);
  require(!borrows || config.slow_memory.bytes == 0, "slow_memory goes with pool_bytes, and not with memory");
  const std::size_t slow_blocks = config.slow_memory.bytes / layout.block_bytes();
  require(config.slow_memory.bytes == 0 || (0 < slow_blocks && slow_blocks < max_blocks), "slow_memory.bytes (",
          config.slow_memory.bytes, ") must hold between 1 and ", max_blocks - 1, " blocks of ", layout.block_bytes());
  const std::size_t slow_summaries = slow_blocks * summary_bytes;
  const std::size_t min_bytes =
      slow_summaries +
      block_bytes * static_cast<std::size_t>(groups.size() * (1 + layout.staging_parts()) + layout.state_parts());
  require(bytes >= min_bytes, "a pool of ", bytes, " bytes is too small: the first ", layout.block_size(), " tokens",
          slow_summaries > 0 ? ", and the summaries of slow memory," : "", " take ", min_bytes);
  return {config.model,
          (bytes - slow_summaries) / block_bytes + slow_blocks,
          layout.block_size(),
          config.limits,
          layout.staging_parts(),
          config.prompts,
          layout.block_bytes(),
          interleaves,
          layout.state_parts(),
          config.reading,
          slow_blocks};
}

}  // namespace detail

/// The memory that a manager's plans act on. A `cache` is one manager and one pool. To split a model across devices,
/// give one manager several pools, and apply every plan to each of them, in order. Block ids mean the same in all.
template <storage_policy Storage, cache_backend Backend = cpu_backend, block_table Table = flat_table>
class kv_pool {
 public:
  /// Depends on the storage and the table alone, and so do the kernels.
  using view_type = cache_view<Storage, detail::group_table_of<Table>>;

  /// For the manager of such pools. `config.pool_bytes` is what one pool with the whole model would take. Each pool has
  /// as many blocks as that one, of `block_bytes(manager, pool_config)` each.
  template <eviction_policy Eviction = lru>
  [[nodiscard]] static manager_config manager_config_for(const cache_config& config, const Eviction& eviction = {}) {
    detail::require(config.memory.empty(), "give memory to each pool in its pool_config, and pool_bytes here");
    return detail::size_manager<Storage, Backend>(config, detail::layers_apart(eviction), true);
  }

  /// The bytes of one block of a pool with this config. Borrowed memory must hold `manager.config().blocks` of them.
  [[nodiscard]] static std::size_t block_bytes(const auto& manager, const pool_config& config) {
    return layout_for(manager.config(), manager.groups(), config).block_bytes();
  }
  [[nodiscard]] std::size_t block_bytes() const noexcept { return layout_.block_bytes(); }

  /// Make it before the manager's first plan. It keeps no reference to the manager. On CUDA it takes the current
  /// device.
  template <class Manager>
    requires std::same_as<typename Manager::table_type, detail::group_table_of<Table>>
  explicit kv_pool(const Manager& manager, const pool_config& config = {})
      : layout_(layout_for(manager.config(), manager.groups(), config)),
        backend_(backend_shape_for(manager, config)),
        view_(first_layer_of(manager), 0, layout_.places(), backend_.places(), mixed_layers()) {}

  /// Throws if `apply` would refuse these arguments. It lets a caller find that out before the manager makes a plan.
  void check([[maybe_unused]] const auto&... arguments) {
    if constexpr (requires { backend_.check_device(arguments...); }) backend_.check_device(arguments...);
    if constexpr (requires { backend_.check(arguments...); }) backend_.check(arguments...);
  }

  /// Makes the plan's block copies and updates the view's tables. Arguments, such as a stream, go to the back end. The
  /// batch is valid until the next call, and on the CPU only as long as the plan is.
  template <class... Arguments>
    requires requires(Backend backend, const step_plan& plan, Arguments&&... arguments) {
      backend.apply(plan, std::forward<Arguments>(arguments)...);
    }
  batch_view apply(const step_plan& plan, Arguments&&... arguments) {
    check(arguments...);
    batch_view batch = backend_.apply(plan, std::forward<Arguments>(arguments)...);
    // The refusal comes last, so that the pool's tables stay in step with the manager's.
    if constexpr (!whole_plan_backend<Backend>) detail::require_plain(plan);
    detail::label_mass(batch, plan);
    return batch;
  }

  [[nodiscard]] view_type view() const noexcept { return view_; }
  [[nodiscard]] block_layout layout() const noexcept { return layout_.layout(); }
  [[nodiscard]] Backend& backend() noexcept { return backend_; }
  [[nodiscard]] const Backend& backend() const noexcept { return backend_; }

  /// For the tiers. The result refers to this pool, which must not be moved while it is in use.
  [[nodiscard]] detail::pool_description describe() {
    detail::pool_description whole{backend_.pool(),
                                   block_bytes(),
                                   layout(),
                                   Backend::space,
                                   {},
                                   detail::format_name<typename Storage::first_format>,
                                   detail::format_name<typename Storage::second_format>,
                                   Storage::is_latent,
                                   {}};
    if constexpr (requires { link_to(backend_); }) whole.link = link_to(backend_);
    if constexpr (requires { summarizer_of(backend_, view_); }) {
      if (backend_.summaries() != nullptr) whole.summarize = summarizer_of(backend_, view_);
    }
    for (const layer_place& place : layout_.places())
      whole.layers.emplace_back(place, layout_.block_size(), layout(), Storage());
    for (int index = 0; index < view_.layers(); ++index) {
      whole.add_state(view_.layer(index).recurrent);
      whole.add_state(view_.layer(index).convolution);
    }
    return whole;
  }

 private:
  [[nodiscard]] static detail::pool_layout<Storage> layout_for(const manager_config& whole, const layer_groups& groups,
                                                               const pool_config& config) {
    const std::vector<layer_place> places = detail::shard_of(groups.places(), config);
    if (detail::widest_state_row(places) > 0) {
      detail::require(whole_plan_backend<Backend>, "a model with states needs a whole_plan_backend");
      detail::require(
          whole.state_parts > 0,
          "the model has states, but the manager's state_parts is 0: make its config with manager_config_for");
    }
    auto layout = detail::layout_on<Storage, Backend>(places, whole.block_size, config.layout, whole.state_parts);
    const int parts = whole.staging_parts;
    detail::require(layout.staging_parts() == 0 || (parts >= layout.staging_parts() && whole.block_size % parts == 0),
                    "the manager's staging_parts (", parts, ") does not suit this storage, which needs ",
                    layout.staging_parts(), ": make its config with manager_config_for");
    return layout;
  }

  [[nodiscard]] backend_shape backend_shape_for(const auto& manager, const pool_config& config) const {
    const std::span<std::byte> memory = config.memory;
    const manager_config& whole = manager.config();
    detail::require(manager.statistics().free_blocks == whole.blocks && manager.statistics().sequences == 0,
                    "a pool must be made before its manager admits a request");
    detail::require_aligned(memory);
    detail::require(memory.empty() || memory.size() / block_bytes() >= whole.blocks, "memory has ", memory.size(),
                    " bytes, but the manager's ", whole.blocks, " blocks take ", block_bytes(), " each");
    const int groups = manager.groups().size();
    backend_shape shape{whole.blocks,
                        block_bytes(),
                        memory,
                        manager.table_words(),
                        layout_.places(),
                        groups,
                        whole.limits.sequences,
                        static_cast<std::int64_t>(whole.blocks) / groups * whole.block_size,
                        manager.max_masses()};
    shape.state_parts = whole.state_parts;
    shape.summary_bytes = layout_.summary_bytes(whole.reading);
    detail::require(summary_backend<Backend> || !whole.reading.is_on(), "selective reading needs a summary_backend");
    shape.slow_blocks = whole.slow_blocks;
    shape.slow_folder = config.slow_folder;
    detail::require(whole.slow_blocks == 0 || !memory.empty() || detail::offers_slow_memory<Backend>,
                    "this back end has no slow memory");
    return shape;
  }

  /// As if it were at the start of a block in group 0. It has planes only if all layers have the same.
  [[nodiscard]] typename view_type::layer_type first_layer_of(const auto& manager) {
    const manager_config& whole = manager.config();
    typename view_type::layer_type layer;
    layer.table = manager.table_in(backend_.table_words());
    layer.blocks = static_cast<int>(whole.blocks);
    layer.block_size = whole.block_size;
    layer.space = Backend::space;
    if constexpr (summary_backend<Backend>) {
      const auto bytes = static_cast<std::int64_t>(layout_.summary_bytes(whole.reading));
      if (bytes > 0)
        layer.summaries = {backend_.summaries(), bytes, 0, whole.block_size / summary_tokens, whole.reading};
      if (whole.limits.tokens != 0)
        layer.summaries.max_tokens = detail::round_up(whole.limits.tokens, whole.block_size);
    }
    if constexpr (detail::staged_storage<Storage>) {
      layer.staging.part_tokens = whole.block_size / whole.staging_parts;
      layer.staging.group = manager.groups().size() / (1 + whole.staging_parts);
    }
    if (mixed_layers().bytes == nullptr) memory().shape(layer, layout_.places().front());
    return layer;
  }

  [[nodiscard]] detail::pool_memory memory() noexcept {
    return {backend_.pool(), static_cast<std::int64_t>(block_bytes()), layout()};
  }

  [[nodiscard]] detail::pool_memory mixed_layers() noexcept {
    const auto places = layout_.places();
    const auto is_like_first = [&](const layer_place& place) {
      return place.heads == places.front().heads && place.index_keys.width == 0 && !place.has_states();
    };
    return std::all_of(places.begin(), places.end(), is_like_first) ? detail::pool_memory() : memory();
  }

  detail::pool_layout<Storage> layout_;
  Backend backend_;
  view_type view_;
};

}  // namespace kvcache
