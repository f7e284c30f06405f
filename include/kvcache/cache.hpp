#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "kvcache/manager/manager.hpp"
#include "kvcache/view/detail/pending_plans.hpp"
#include "kvcache/view/kv_pool.hpp"

namespace kvcache {
namespace detail {

/// The calls that `cache` and `any_cache` have: those of a manager, whose plans go to one pool.
template <class Pool, class Eviction, class Allocator, class Table>
class basic_cache : private manager<Eviction, Allocator, Table> {
  using base = manager<Eviction, Allocator, Table>;
  static constexpr bool fetches_mass = requires(Pool pool) { pool.backend().fetch_mass(); };

 public:
  using view_type = typename Pool::view_type;

  using base::admit;
  using base::attach_encoder;
  using base::blocks_freed_by;
  using base::blocks_needed;
  using base::catch_up;
  using base::explain;
  using base::extend_prompt;
  using base::fits;
  using base::fork;
  using base::groups;
  using base::invalidate;
  using base::length;
  using base::min_length;
  using base::next_chunk;
  using base::probe;
  using base::release;
  using base::reserve;
  using base::reserve_drafts;
  using base::statistics;
  using base::table;
  using base::take_events;
  using base::transfers;
  using base::truncate;
  using base::usage;

  /// Makes a batch of all tokens reserved since the last one, copies the blocks that are about to be
  /// written while shared, and updates the view's tables. The batch is valid until the next call.
  /// Arguments, such as a stream, go to the back end.
  template <class... Arguments>
    requires requires(Pool pool, const step_plan& plan, Arguments&&... arguments) {
      pool.apply(plan, std::forward<Arguments>(arguments)...);
    }
  batch_view prepare(Arguments&&... arguments) {
    pool_.check(arguments...);
    observe();
    const batch_view batch = pool_.apply(base::prepare(), std::forward<Arguments>(arguments)...);
    is_unobserved_ = plan().masses > 0;
    return batch;
  }

  /// For a budget that watches attention: starts to copy the latest batch's attention mass to the host, and scores
  /// blocks by all that has arrived. It never waits. `commit` and `prepare` call it, which is enough on the CPU. On a
  /// GPU, call it after the last layer, so that the batch's own commits can use its mass.
  /// Slow memory learns in the same way which blocks were read.
  void observe() {
    if constexpr (fetches_mass) {
      if (is_unobserved_) pending_.push_if(plan(), [&] { return pool_.backend().fetch_mass(); });
      is_unobserved_ = false;
      score_arrived_mass();
    }
  }

  /// As the manager's.
  void commit(sequence_id id, std::span<const token_id> tokens) {
    if constexpr (fetches_mass) {
      if (is_unobserved_ && reaches_latest_batch(id, length(id) + tokens.size())) observe();
      score_arrived_mass();
    }
    base::commit(id, tokens);
  }

  /// Keeps one path of the sequence's tree of drafts, and drops the rest: the manager's `accept`, and then
  /// `move_drafts` in every layer. Call it after the last layer has run, and before `commit` and the next `prepare`.
  template <class Context>
  void accept(Context&& context, sequence_id id, std::span<const std::int32_t> path) {
    move_drafts(context, view().layer(0), draft_path());  // refuses an unfit context while nothing has changed
    const draft_path kept = base::accept(id, path);
    for (int index = 0; index < view().layers(); ++index) move_drafts(context, view().layer(index), kept);
  }

  /// For capturing a CUDA graph: whichever batch is the latest when a kernel runs, padded to this size.
  /// Replay the graph only for a `plan()` with no more rows and tokens than these. Trees of drafts need a graph with
  /// more tokens than rows.
  [[nodiscard]] batch_view padded_batch(int rows, std::int64_t tokens) const
    requires requires(const Pool pool) { pool.backend().padded(rows, tokens); }
  {
    batch_view batch = pool_.backend().padded(rows, tokens);
    batch.block_mass = {batch.block_mass.data(), base::max_masses(tokens)};
    label_mass(batch, plan());
    return batch;
  }

  /// The latest batch in host memory, with the sequence of each row.
  using base::plan;

  [[nodiscard]] view_type view() const noexcept { return pool_.view(); }
  [[nodiscard]] std::size_t block_bytes() const noexcept { return pool_.block_bytes(); }

  /// For the tiers and `export_table`. Apply no plan to it yourself.
  [[nodiscard]] Pool& pool() noexcept { return pool_; }
  [[nodiscard]] const Pool& pool() const noexcept { return pool_; }

 protected:
  /// `pool_arguments` follow the manager, in the pool's constructor.
  basic_cache(const manager_config& config, Eviction&& eviction, const auto&... pool_arguments)
      : base(config, std::move(eviction)), pool_(static_cast<const base&>(*this), pool_arguments...) {}

 private:
  /// Whether a commit up to `end` includes tokens of the latest batch, which shows that the batch has run.
  [[nodiscard]] bool reaches_latest_batch(sequence_id id, std::size_t end) const noexcept {
    return std::any_of(plan().rows.begin(), plan().rows.end(), [&](const batch_row& row) {
      return row.table_row == id.index && std::cmp_greater(end, row.cache_position(0)) &&
             std::cmp_less_equal(end, row.length);
    });
  }

  void score_arrived_mass() {
    for (; !pending_.empty(); pending_.pop()) {
      const std::span<const float> mass = pool_.backend().take_mass();
      if (mass.empty()) return;
      base::observe(pending_.front(), mass);
    }
  }

  Pool pool_;
  pending_plans pending_;
  bool is_unobserved_ = false;
};

[[nodiscard]] inline pool_config whole_pool(const cache_config& config) noexcept {
  return {0, 0, 0, 1, config.layout, config.memory, config.slow_memory.folder};
}

}  // namespace detail

/// A paged KV cache: a `manager`, whose calls it shares, and the `kv_pool` that its plans act on.
template <storage_policy Storage, eviction_policy Eviction = lru, cache_backend Backend = cpu_backend,
          block_allocator Allocator = free_list, block_table Table = flat_table>
class cache : public detail::basic_cache<kv_pool<Storage, Backend, Table>, Eviction, Allocator, Table> {
  using base = detail::basic_cache<kv_pool<Storage, Backend, Table>, Eviction, Allocator, Table>;
  static_assert(!detail::budget_policy<Eviction> || mass_backend<Backend>, "a budget needs a mass_backend");

 public:
  explicit cache(const cache_config& config, Eviction eviction = {})
      : base(detail::size_manager<Storage, Backend>(config, detail::layers_apart(eviction), false), std::move(eviction),
             detail::whole_pool(config)) {}

  /// The bytes of one block under this config, for sizing its pool. Key summaries take a little more of
  /// `pool_bytes`, and lie outside borrowed `memory`.
  [[nodiscard]] static std::size_t block_bytes(const cache_config& config, const Eviction& eviction = {}) {
    const layer_groups groups(config.model, 0, detail::layers_apart(eviction));
    return detail::layout_on<Storage, Backend>(groups.places(), config.block_size, config.layout).block_bytes();
  }
  using base::block_bytes;
};

}  // namespace kvcache
