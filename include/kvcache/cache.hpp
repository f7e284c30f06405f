#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "kvcache/manager/manager.hpp"
#include "kvcache/storage/storage.hpp"
#include "kvcache/view/backend.hpp"
#include "kvcache/view/cache_view.hpp"
#include "kvcache/view/pool_layout.hpp"

namespace kvcache {

class cpu_backend;

/// A paged KV cache: a `manager`, whose calls it shares, and the memory that its plans act on.
template <storage_policy Storage, eviction_policy Eviction = lru, cache_backend Backend = cpu_backend,
          block_allocator Allocator = free_list, block_table Table = flat_table>
class cache : private manager<Eviction, Allocator, Table> {
  using base = manager<Eviction, Allocator, Table>;
  using layout_type = detail::pool_layout<Storage>;

 public:
  /// Depends on the storage and the table alone, and so do the kernels.
  using view_type = cache_view<Storage, typename base::table_type>;

  explicit cache(const cache_config& config, Eviction eviction = {})
      : cache(config, layout_for(config), std::move(eviction)) {}

  /// The bytes of one block under this config, for sizing its pool.
  [[nodiscard]] static std::size_t block_bytes(const cache_config& config) { return layout_for(config).block_bytes(); }
  [[nodiscard]] std::size_t block_bytes() const noexcept { return block_bytes_; }

  using base::admit;
  using base::commit;
  using base::fits;
  using base::fork;
  using base::groups;
  using base::length;
  using base::probe;
  using base::release;
  using base::reserve;
  using base::statistics;
  using base::table;
  using base::truncate;

  /// Makes a batch of all tokens reserved since the last one, copies the blocks that are about to be
  /// written while shared, and updates the view's tables. The batch is valid until the next call.
  /// Arguments, such as a stream, go to the back end.
  template <class... Arguments>
    requires requires(Backend backend, const step_plan& plan, Arguments&&... arguments) {
      backend.apply(plan, std::forward<Arguments>(arguments)...);
    }
  batch_view prepare(Arguments&&... arguments) {
    if constexpr (requires { backend_.check(arguments...); }) backend_.check(arguments...);
    return backend_.apply(base::prepare(), std::forward<Arguments>(arguments)...);
  }

  /// For capturing a CUDA graph: whichever batch is the latest when a kernel runs, padded to this size.
  /// Replay the graph only for a `plan()` with no more rows and tokens than these.
  [[nodiscard]] batch_view padded_batch(int rows, std::int64_t tokens) const
    requires requires(const Backend backend) { backend.padded(rows, tokens); }
  {
    return backend_.padded(rows, tokens);
  }

  /// The latest batch in host memory, with the sequence of each row.
  using base::plan;

  [[nodiscard]] view_type view() const noexcept { return view_; }

 private:
  cache(const cache_config& config, const layout_type& layout, Eviction eviction)
      : base({.model = config.model,
              .blocks = blocks_for(config, layout),
              .block_size = layout.block_size(),
              .limits = config.limits,
              .staging_parts = layout.staging_parts()},
             std::move(eviction)),
        block_bytes_(layout.block_bytes()),
        backend_(backend_shape{
            .blocks = statistics().blocks,
            .block_bytes = layout.block_bytes(),
            .memory = config.memory,
            .table_words = base::table_words(),
            .places = groups().places(),
            .groups = groups().size(),
            .most_rows = config.limits.sequences,
            .most_tokens = static_cast<std::int64_t>(statistics().blocks) / groups().size() * layout.block_size()}),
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

  static layout_type layout_for(const cache_config& config) {
    return {config.model, layer_groups(config.model).layers_per_group(), config.block_size,
            config.layout == block_layout::native ? Backend::native_layout : config.layout};
  }

  static std::size_t blocks_for(const cache_config& config, const layout_type& layout) {
    const bool borrows = !config.memory.empty();
    detail::require(borrows != (config.pool_bytes != 0), "give either pool_bytes (", config.pool_bytes, ") or memory (",
                    config.memory.size(), " bytes), and not both");
    detail::require(reinterpret_cast<std::uintptr_t>(config.memory.data()) % layout_type::alignment == 0,
                    "memory must be aligned to ", layout_type::alignment, " bytes");
    const std::size_t bytes = borrows ? config.memory.size() : config.pool_bytes;
    const std::size_t least =
        layout.block_bytes() * static_cast<std::size_t>(layer_groups(config.model, layout.staging_parts()).size());
    detail::require(bytes >= least, "a pool of ", bytes, " bytes is too small: the first ", layout.block_size(),
                    " tokens take ", least);
    return bytes / layout.block_bytes();
  }

  std::size_t block_bytes_;
  Backend backend_;
  view_type view_;
};

}  // namespace kvcache
