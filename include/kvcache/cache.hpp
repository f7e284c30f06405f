#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/manager/detail/pending_plans.hpp"
#include "kvcache/manager/manager.hpp"
#include "kvcache/storage/storage.hpp"
#include "kvcache/view/backend.hpp"
#include "kvcache/view/cache_view.hpp"
#include "kvcache/view/detail/pool_layout.hpp"

namespace kvcache {

class cpu_backend;

namespace detail {

/// What the tiers and `export_table` need of a cache's insides.
struct cache_parts {
  static auto& manager(auto& cache) noexcept { return cache.as_manager(); }
  static auto& backend(auto& cache) noexcept { return cache.backend_; }
  static block_layout layout(const auto& cache) noexcept { return cache.layout_; }
};

}  // namespace detail

/// A paged KV cache: a `manager`, whose calls it shares, and the memory that its plans act on.
template <storage_policy Storage, eviction_policy Eviction = lru, cache_backend Backend = cpu_backend,
          block_allocator Allocator = free_list, block_table Table = flat_table>
class cache : private manager<Eviction, Allocator, Table> {
  using base = manager<Eviction, Allocator, Table>;
  using layout_type = detail::pool_layout<Storage>;
  static_assert(!detail::budget_policy<Eviction> || mass_backend<Backend>, "a budget needs a mass_backend");

 public:
  /// Depends on the storage and the table alone, and so do the kernels.
  using view_type = cache_view<Storage, typename base::table_type>;

  [[KVCACHE_COLD]] explicit cache(const cache_config& config, Eviction eviction = {})
      : cache(config, layout_for(config, eviction), detail::layers_apart(eviction), std::move(eviction)) {}

  /// The bytes of one block under this config, for sizing its pool.
  [[nodiscard]] static std::size_t block_bytes(const cache_config& config, const Eviction& eviction = {}) {
    return layout_for(config, eviction).block_bytes();
  }
  [[nodiscard]] std::size_t block_bytes() const noexcept { return block_bytes_; }

  using base::admit;
  using base::blocks_freed_by;
  using base::blocks_needed;
  using base::catch_up;
  using base::explain;
  using base::fits;
  using base::fork;
  using base::groups;
  using base::invalidate;
  using base::length;
  using base::min_length;
  using base::probe;
  using base::release;
  using base::reserve;
  using base::statistics;
  using base::table;
  using base::take_events;
  using base::truncate;
  using base::usage;

  /// Makes a batch of all tokens reserved since the last one, copies the blocks that are about to be
  /// written while shared, and updates the view's tables. The batch is valid until the next call.
  /// Arguments, such as a stream, go to the back end.
  template <class... Arguments>
    requires requires(Backend backend, const step_plan& plan, Arguments&&... arguments) {
      backend.apply(plan, std::forward<Arguments>(arguments)...);
    }
  batch_view prepare(Arguments&&... arguments) {
    if constexpr (requires { backend_.check_device(arguments...); }) backend_.check_device(arguments...);
    if constexpr (requires { backend_.check(arguments...); }) backend_.check(arguments...);
    observe();
    batch_view batch = backend_.apply(base::prepare(), std::forward<Arguments>(arguments)...);
    is_unobserved_ = plan().masses > 0;
    batch.mass_groups = plan().mass_groups;
    return batch;
  }

  /// For a budget that watches attention: starts to bring the latest batch's to the host, and takes in all that
  /// has arrived. It never waits. `commit` and `prepare` call it, which is enough on the CPU. On a GPU, call it
  /// after the last layer, so that the batch's own commits can know its attention.
  void observe() {
    if constexpr (detail::budget_policy<Eviction>) {
      if (is_unobserved_) awaited_.push_if(plan(), [&] { return backend_.fetch_mass(); });
      is_unobserved_ = false;
      take_in_mass();
    }
  }

  /// As the manager's.
  void commit(sequence_id id, std::span<const token_id> tokens) {
    if constexpr (detail::budget_policy<Eviction>) {
      if (is_unobserved_ && reaches_latest_batch(id, length(id) + tokens.size())) observe();
      take_in_mass();
    }
    base::commit(id, tokens);
  }

  /// For capturing a CUDA graph: whichever batch is the latest when a kernel runs, padded to this size.
  /// Replay the graph only for a `plan()` with no more rows and tokens than these.
  [[nodiscard]] batch_view padded_batch(int rows, std::int64_t tokens) const
    requires requires(const Backend backend) { backend.padded(rows, tokens); }
  {
    batch_view batch = backend_.padded(rows, tokens);
    batch.block_mass = {batch.block_mass.data(), base::max_masses(tokens)};
    batch.mass_groups = plan().mass_groups;
    return batch;
  }

  /// The latest batch in host memory, with the sequence of each row.
  using base::plan;

  [[nodiscard]] view_type view() const noexcept { return view_; }

 private:
  friend struct detail::cache_parts;

  cache(const cache_config& config, const layout_type& layout, int layers_apart, Eviction&& eviction)
      : base({.model = config.model,
              .blocks = blocks_for(config, layout, layers_apart),
              .block_size = layout.block_size(),
              .limits = config.limits,
              .staging_parts = layout.staging_parts(),
              .prompts = config.prompts,
              .block_bytes = layout.block_bytes()},
             std::move(eviction)),
        layout_(layout.layout()),
        block_bytes_(layout.block_bytes()),
        backend_(backend_shape{
            .blocks = statistics().blocks,
            .block_bytes = layout.block_bytes(),
            .memory = config.memory,
            .table_words = base::table_words(),
            .places = groups().places(),
            .groups = groups().size(),
            .max_rows = config.limits.sequences,
            .max_tokens = static_cast<std::int64_t>(statistics().blocks) / groups().size() * layout.block_size(),
            .max_masses = base::max_masses()}),
        view_({.first = layout.first_plane(backend_.pool()),
               .second = layout.second_plane(backend_.pool()),
               .table = base::table_in(backend_.table_words()),
               .blocks = static_cast<int>(statistics().blocks),
               .block_size = layout.block_size(),
               .query_heads = config.model.query_heads,
               .kv_heads = config.model.kv_heads,
               .space = Backend::space,
               .staging = layout.staging(backend_.pool(), groups().size() / (1 + layout.staging_parts()))},
              layout.layer_bytes(), groups().places(), backend_.places()) {}

  [[nodiscard]] base& as_manager() noexcept { return *this; }

  /// If not, the latest batch may not have run yet.
  [[nodiscard]] bool reaches_latest_batch(sequence_id id, std::size_t end) const noexcept {
    return std::any_of(plan().rows.begin(), plan().rows.end(), [&](const batch_row& row) {
      return row.table_row == id.index && std::cmp_greater(end, row.cache_position(0)) &&
             std::cmp_less_equal(end, row.length);
    });
  }

  void take_in_mass() {
    for (; !awaited_.empty(); awaited_.pop()) {
      const std::span<const float> mass = backend_.take_mass();
      if (mass.empty()) return;
      base::observe(awaited_.front(), mass);
    }
  }

  [[KVCACHE_COLD]] static layout_type layout_for(const cache_config& config, const Eviction& eviction) {
    // Transposed, the keys of a small block would not fill a vector.
    const block_layout native =
        0 < config.block_size && config.block_size < 16 ? block_layout::head_major : Backend::native_layout;
    return {config.model, layer_groups(config.model, 0, detail::layers_apart(eviction)).layers_per_group(),
            config.block_size, config.layout == block_layout::native ? native : config.layout};
  }

  [[KVCACHE_COLD]] static std::size_t blocks_for(const cache_config& config, const layout_type& layout,
                                                 int layers_apart) {
    const bool borrows = !config.memory.empty();
    detail::require(borrows != (config.pool_bytes != 0), "give either pool_bytes (", config.pool_bytes, ") or memory (",
                    config.memory.size(), " bytes), and not both");
    detail::require(reinterpret_cast<std::uintptr_t>(config.memory.data()) % layout_type::alignment == 0,
                    "memory must be aligned to ", layout_type::alignment, " bytes");
    const std::size_t bytes = borrows ? config.memory.size() : config.pool_bytes;
    const std::size_t least =
        layout.block_bytes() *
        static_cast<std::size_t>(layer_groups(config.model, layout.staging_parts(), layers_apart).size());
    detail::require(bytes >= least, "a pool of ", bytes, " bytes is too small: the first ", layout.block_size(),
                    " tokens take ", least);
    return bytes / layout.block_bytes();
  }

  block_layout layout_;
  std::size_t block_bytes_;
  Backend backend_;
  view_type view_;
  detail::awaited_plans awaited_;
  bool is_unobserved_ = false;
};

}  // namespace kvcache
