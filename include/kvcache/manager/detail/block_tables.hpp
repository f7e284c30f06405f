#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/manager/detail/block_pool.hpp"
#include "kvcache/manager/detail/retention.hpp"
#include "kvcache/table/detail/table_store.hpp"

namespace kvcache::detail {

/// What an operation would take. The manager asks first and acts after, so a refusal changes nothing.
struct demand {
  std::int64_t blocks = 0;
  std::int64_t table_room = 0;
  std::int64_t longest_row = 0;
};

/// Which sequence holds which blocks: keeps the tables and the pool's counts in step. A sequence is
/// named by its index. Nothing here checks its arguments or can fail.
template <eviction_policy Eviction, block_allocator Allocator, block_table Table>
class holdings {
 public:
  [[KVCACHE_COLD]] holdings(const manager_config& config, const bookkeeping& sizes, Eviction eviction)
      : families_(sizes.families.begin(), sizes.families.end()),
        block_size_(config.block_size),
        block_bits_(std::countr_zero(static_cast<unsigned>(config.block_size))),
        rewind_(config.limits.rewind),
        row_entries_(sizes.tables().row_entries),
        rules_(config.limits.sequences),
        pool_(config, sizes, std::move(eviction)),
        tables_(sizes.tables(), config.limits.sequences) {}

  [[nodiscard]] const Eviction& eviction() const noexcept { return prefixes().queue().eviction(); }
  [[nodiscard]] std::span<const layer_family> families() const noexcept { return families_; }
  [[nodiscard]] auto& pool() noexcept { return pool_; }
  [[nodiscard]] const auto& pool() const noexcept { return pool_; }
  [[nodiscard]] auto& tables() noexcept { return tables_; }
  [[nodiscard]] const auto& tables() const noexcept { return tables_; }
  [[nodiscard]] const fixed_array<retention_rule>& rules() const noexcept { return rules_; }
  [[nodiscard]] retention_rule& rule(int sequence) noexcept { return rules_[sequence]; }

  [[nodiscard]] bool can_meet(const demand& wanted) const noexcept {
    return wanted.blocks <= pool_.available_blocks() && wanted.table_room <= tables_.policy().room_left() &&
           wanted.longest_row <= row_entries_;
  }

  /// The most that a sequence holds on its way to `length`, if it commits after every `chunk`.
  [[nodiscard]] demand peak(const retention_rule& rule, std::int64_t length, std::int64_t chunk) const noexcept {
    demand total;
    for (const layer_family& family : families_) {
      const std::int64_t entries = lesser(blocks_for(length), max_entries(rule, family, chunk));
      count(total, family, 0, entries, entries);
    }
    return total;
  }

  /// To start on a hit, and reserve the tokens up to `end`.
  [[nodiscard]] demand to_adopt(prefix_hit hit, std::int32_t end) const noexcept {
    demand total;
    for (const layer_family& family : families_) {
      const std::int64_t fresh = blocks_for(end) - blocks_for(hit.tokens);
      count(total, family, 0, shared_entries(hit, family) + fresh,
            idle_entries(hit, family) + (hit.tokens % block_size_ != 0 ? 1 : 0) + fresh);
    }
    return total;
  }

  /// The most blocks that a sequence takes between its first `prepare` after a hit and `length`, counted from before
  /// the hit, if it commits after every `chunk`.
  [[nodiscard]] std::int64_t blocks_to_reach(prefix_hit hit, const retention_rule& rule, std::int32_t length,
                                             std::int64_t chunk) const noexcept {
    std::int64_t blocks = 0;
    for (const layer_family& family : families_) {
      std::int64_t taken = idle_entries(hit, family) + blocks_for(length) - blocks_for(hit.tokens);
      // A copy takes the place of its source.
      if (hit.tokens % block_size_ != 0 && !prefixes().is_idle(prefixes().bundle_at(hit.last, family))) ++taken;
      blocks += lesser(taken, max_entries(rule, family, chunk)) * family.groups;
    }
    return blocks;
  }

  /// The same for a live sequence that adds the positions `added`, counted from now.
  [[nodiscard]] std::int64_t blocks_to_reach(int sequence, position_range added, std::int64_t chunk) const noexcept {
    std::int64_t blocks = 0;
    for (const layer_family& family : families_) {
      std::int64_t taken = blocks_for(added.end) - blocks_for(added.begin);
      // Blocks that it alone holds come back as it drops them.
      if (const std::int64_t limit = max_entries(rules_[sequence], family, chunk);
          size(sequence, family) + taken > limit)
        taken = std::clamp<std::int64_t>(limit - own_entries(sequence, family), 0, taken);
      blocks += (taken + (must_copy(sequence, family, added) ? 1 : 0)) * family.groups;
    }
    return blocks;
  }

  /// The blocks that nothing but the sequence uses.
  [[nodiscard]] std::int64_t own_blocks(int sequence) const noexcept {
    std::int64_t blocks = 0;
    for (const layer_family& family : families_) blocks += own_entries(sequence, family) * family.groups;
    return blocks;
  }

  /// To move a sequence ahead to a hit. That takes idle blocks at most, so only the tables can be short.
  [[nodiscard]] demand to_skip(int sequence, prefix_hit hit) const noexcept {
    demand total;
    for (const layer_family& family : families_)
      count(total, family, size(sequence, family), shared_entries(hit, family), 0);
    return total;
  }

  /// Before a sequence adopts a hit past its `length`: it keeps the full blocks that the hit's next query sees.
  void skip(int sequence, std::int32_t length, prefix_hit hit) noexcept {
    cut(sequence, length - length % block_size_);
    for (const layer_family& family : families_)
      remove(sequence, family, visible_from(hit.tokens, family.window).recent.begin,
             [](std::int32_t /*position*/) { return true; });
  }

  /// Gives a sequence the cached blocks that its next query sees, after those of them that it has.
  void adopt(int sequence, prefix_hit hit, caching_terms terms, bool is_resumed) noexcept {
    const node_id part = prefixes().last_whole(hit) == hit.last ? no_node : hit.last;
    for (const layer_family& family : families_) {
      const std::int32_t kept = size(sequence, family);
      const std::int32_t entries = shared_entries(hit, family);
      resize(sequence, family, entries);
      node_id node = hit.last;
      std::int32_t position = round_up(hit.tokens, block_size_);
      for (std::int32_t index = entries - 1; index >= kept; --index, node = prefixes().tree().parent(node)) {
        const block_id bundle = prefixes().bundle_at(node, family);
        pool_.share(bundle);
        pool_.prefixes().record_hit(bundle, node == part ? prefixes().queue().terms_of(bundle) : terms, is_resumed);
        position -= block_size_;
        set(sequence, family, index, {bundle, position});
      }
    }
  }

  /// Adds to `total`.
  [[nodiscard]] demand to_grow(int sequence, position_range added, demand total = {}) const noexcept {
    const std::int64_t fresh = blocks_for(added.end) - blocks_for(added.begin);
    for (const layer_family& family : families_) {
      const std::int32_t entries = size(sequence, family);
      count(total, family, entries, entries + fresh, fresh + (must_copy(sequence, family, added) ? 1 : 0));
    }
    return total;
  }

  /// For different sequences in turn, each by `added(reservation)`. Of forks that all write to the block which they
  /// share, the last needs no copy.
  [[nodiscard]] demand to_grow_all(std::span<const reservation> wanted, const auto& added) {
    const auto change_owners = [&](const reservation& each, std::int32_t change) {
      if (!continues_block(added(each))) return;
      for (const layer_family& family : families_) pool_.suppose_owners(last_bundle(each.id.index, family), change);
    };
    demand total;
    for (const reservation& each : wanted) {
      total = to_grow(each.id.index, added(each), total);
      change_owners(each, -1);
    }
    for (const reservation& each : wanted) change_owners(each, 1);
    return total;
  }

  /// Makes the positions `added`, which follow the sequence's end, writable.
  void grow(int sequence, position_range added) noexcept {
    const auto fresh = static_cast<std::int32_t>(blocks_for(added.end) - blocks_for(added.begin));
    for (const layer_family& family : families_) {
      const std::int32_t entries = size(sequence, family);
      if (must_copy(sequence, family, added)) {
        const table_entry last = entry(sequence, family, entries - 1);
        set(sequence, family, entries - 1, {pool_.take_copy(last.block, family), last.first_position});
      }
      if (fresh > 0) resize(sequence, family, entries + fresh);
      for (std::int32_t index = 0; index < fresh; ++index) {
        set(sequence, family, entries + index,
            {pool_.take(family), round_up(added.begin, block_size_) + index * block_size_});
      }
    }
  }

  [[nodiscard]] demand to_fork(int parent) const noexcept {
    demand total;
    for (const layer_family& family : families_) count(total, family, 0, size(parent, family), 0);
    return total;
  }

  void fork(int parent, int child) noexcept {
    rules_[child] = rules_[parent];
    for (const layer_family& family : families_) {
      const std::int32_t entries = size(parent, family);
      resize(child, family, entries);
      for (std::int32_t index = 0; index < entries; ++index) {
        const table_entry shared = entry(parent, family, index);
        pool_.share(shared.block);
        set(child, family, index, shared);
      }
    }
  }

  /// `length`, or the start of its block if that block's keys are no longer staged.
  [[nodiscard]] std::int32_t cut_point(int sequence, std::int32_t length) const noexcept {
    const std::int32_t block_start = length - length % block_size_;
    return families_.back().is_staging && !holds(sequence, families_.back(), {block_start, length}) ? block_start
                                                                                                    : length;
  }

  /// Whether the sequence still holds all that its queries at the positions `first` to `last` would see, or all of that
  /// which its budget protects.
  [[nodiscard]] bool can_cut(int sequence, std::int32_t first, std::int32_t last) const noexcept {
    return has_needs(rules_[sequence], first, last,
                     [&](const layer_family& family, position_range range) { return holds(sequence, family, range); });
  }

  /// The same for any sequence, of which `has(family, range)` tells.
  [[nodiscard]] bool has_needs(const retention_rule& rule, std::int32_t first, std::int32_t last,
                               const auto& has) const noexcept {
    return std::all_of(families_.begin(), families_.end(), [&](const layer_family& family) {
      const token_retention mask = mask_of(rule, family);
      visible_keys keys = visible_from(first, family.window, mask);
      if (rule.has_holes && is_budgeted(rule, family))
        keys.recent.begin = greater(keys.recent.begin, first - rule.recent + 1);
      return has(family, position_range{keys.sinks.begin, lesser(mask.sinks, last)}) &&
             has(family, position_range{lesser(keys.recent.begin, first - first % block_size_), last});
    });
  }

  [[nodiscard]] demand to_hold(const layer_family& family, std::int64_t entries, demand total) const noexcept {
    count(total, family, 0, entries, entries);
    return total;
  }

  /// Lets go of the blocks past `length`, last first across the families, since a prefix needs them all.
  void cut(int sequence, std::int32_t length) noexcept {
    for (std::int32_t position = INT32_MAX; position >= length;) {
      std::int32_t next = -1;
      for (const layer_family& family : families_) {
        std::int32_t entries = size(sequence, family);
        if (entries == 0) continue;
        table_entry last = entry(sequence, family, entries - 1);
        if (last.first_position == position) {
          pool_.release(last.block);
          resize(sequence, family, --entries);
          if (entries == 0) continue;
          last = entry(sequence, family, entries - 1);
        }
        next = greater(next, last.first_position);
      }
      position = next;
    }
  }

  /// Lets go of all that the sequence has.
  void clear(int sequence) noexcept {
    cut(sequence, 0);
    for (const layer_family& family : families_) pool_.prefixes().note_slid(sequence, family, no_block);
  }

  /// Lets go of the blocks that no query sees again, even after a rewind from `length`.
  void slide(int sequence, std::int32_t length) noexcept {
    const std::int32_t oldest_query = greater(0, length - rewind_);
    for (const layer_family& family : families_) {
      const token_retention mask = mask_of(rules_[sequence], family);
      const visible_keys keys = visible_from(oldest_query, family.window, mask);
      const block_id last = remove(sequence, family, keys.recent.begin, [&](std::int32_t position) {
        return intersect({position, position + block_size_}, {keys.sinks.begin, mask.sinks}).empty();
      });
      if (last != no_block && prefixes().is_published(last)) pool_.prefixes().note_slid(sequence, family, last);
    }
  }

  /// Lets go of the blocks that the sequence's budget has chosen, by their first positions.
  void drop(int sequence, const layer_family& family, const auto& is_chosen) noexcept {
    rules_[sequence].has_holes = true;
    remove(sequence, family, INT32_MAX, is_chosen);
  }

  /// Whether the sequence alone holds, in every family, an unpublished block at `position`.
  [[nodiscard]] bool owns(int sequence, std::int32_t position) const noexcept {
    return std::all_of(families_.begin(), families_.end(), [&](const layer_family& family) {
      return pool_.is_writable(entry(sequence, family, find(sequence, family, position)).block);
    });
  }

  /// Hangs the sequence's blocks at `position` on `node`. Where an equal request got there first, the
  /// sequence takes the published block and frees its own.
  void publish(int sequence, std::int32_t position, node_id node, caching_terms terms) noexcept {
    for (const layer_family& family : families_) {
      if (family.is_staging) continue;
      const std::int32_t index = find(sequence, family, position);
      const block_id own = entry(sequence, family, index).block;
      if (const block_id published = prefixes().bundle_at(node, family); published == no_block) {
        pool_.prefixes().publish(own, node, family, terms);
      } else {
        pool_.share(published);
        pool_.prefixes().queue().raise(published, terms);
        set(sequence, family, index, {published, position});
        pool_.release(own);
      }
    }
  }

  /// Tells a policy that learns how the sequence ended.
  void finish([[maybe_unused]] int sequence, [[maybe_unused]] std::int32_t answer_tokens) noexcept {
    if constexpr (learning_policy<Eviction>) {
      for (const layer_family& family : families_) {
        std::int32_t end = size(sequence, family);
        while (end > 0 && !prefixes().is_published(entry(sequence, family, end - 1).block)) --end;
        if (end > 0) pool_.prefixes().queue().eviction().finish(entry(sequence, family, end - 1).block, answer_tokens);
      }
    }
  }

  /// Gives the sequence a bundle that it now holds, after all its others.
  void append(int sequence, const layer_family& family, table_entry added) noexcept {
    const std::int32_t entries = size(sequence, family);
    resize(sequence, family, entries + 1);
    set(sequence, family, entries, added);
  }

 private:
  [[nodiscard]] const prefix_cache<Eviction>& prefixes() const noexcept { return pool_.prefixes(); }
  [[nodiscard]] std::int64_t blocks_for(std::int64_t tokens) const noexcept {
    return (tokens + block_size_ - 1) >> block_bits_;
  }

  [[nodiscard]] static token_retention mask_of(const retention_rule& rule, const layer_family& family) noexcept {
    return {family.is_staging ? 0 : rule.mask.sinks, rule.mask.window};
  }

  /// The most entries that a family's window and the rule's mask leave it, while it adds `chunk` tokens.
  [[nodiscard]] std::int64_t window_entries(const retention_rule& rule, const layer_family& family,
                                            std::int64_t chunk) const noexcept {
    const auto [sinks, recent] = mask_of(rule, family);
    const std::int64_t window =
        family.window == 0 || recent == 0 ? greater(family.window, recent) : lesser(family.window, recent);
    return window == 0 ? INT64_MAX : blocks_for(sinks) + blocks_for(window + rewind_ + chunk - 2) + 1;
  }

  /// A budget never has to drop a block of layers whose own window is within it.
  [[nodiscard]] bool is_budgeted(const retention_rule& rule, const layer_family& family) const noexcept {
    return rule.blocks != 0 && !family.is_staging && window_entries(rule, family, 1) > rule.blocks;
  }

  /// The most entries that a family has while a sequence adds `chunk` tokens, under its window and its budget.
  [[nodiscard]] std::int64_t max_entries(const retention_rule& rule, const layer_family& family,
                                         std::int64_t chunk) const noexcept {
    const std::int64_t entries = window_entries(rule, family, chunk);
    return is_budgeted(rule, family) ? lesser(entries, rule.blocks + blocks_for(chunk - 1)) : entries;
  }

  /// Lets go of the blocks that start at a position for which `is_unwanted` holds, if they end by `limit`. Returns the
  /// last of them.
  block_id remove(int sequence, const layer_family& family, std::int32_t limit, const auto& is_unwanted) noexcept {
    const std::int32_t entries = size(sequence, family);
    std::int32_t kept = 0;
    block_id last = no_block;
    for (std::int32_t index = 0; index < entries; ++index) {
      const table_entry held = entry(sequence, family, index);
      const bool is_past = held.first_position + block_size_ > limit;
      if (is_past && kept == index) return no_block;
      if (!is_past && is_unwanted(held.first_position)) {
        pool_.release(held.block);
        last = held.block;
      } else if (kept++ != index) {
        set(sequence, family, kept - 1, held);
      }
    }
    resize(sequence, family, kept);
    return last;
  }

  void count(demand& total, const layer_family& family, std::int32_t from, std::int64_t to,
             std::int64_t bundles) const noexcept {
    const Table& table = tables_.policy();
    total.blocks += bundles * family.groups;
    total.table_room += (table.room_for(static_cast<std::int32_t>(to)) - table.room_for(from)) * family.groups;
    total.longest_row = greater(total.longest_row, to);
  }

  [[nodiscard]] std::int32_t shared_entries(prefix_hit hit, const layer_family& family) const noexcept {
    return ceil_div(hit.tokens, block_size_) - visible_from(hit.tokens, family.window).recent.begin / block_size_;
  }

  [[nodiscard]] std::int64_t idle_entries(prefix_hit hit, const layer_family& family) const noexcept {
    std::int64_t idle = 0;
    node_id node = hit.last;
    for (std::int32_t left = shared_entries(hit, family); left > 0; --left, node = prefixes().tree().parent(node))
      idle += prefixes().is_idle(prefixes().bundle_at(node, family)) ? 1 : 0;
    return idle;
  }

  [[nodiscard]] std::int64_t own_entries(int sequence, const layer_family& family) const noexcept {
    std::int64_t own = 0;
    for (std::int32_t index = 0; index < size(sequence, family); ++index)
      own += pool_.has_one_user(entry(sequence, family, index).block) ? 1 : 0;
    return own;
  }

  [[nodiscard]] bool continues_block(position_range added) const noexcept {
    return !added.empty() && (added.begin & (block_size_ - 1)) != 0;
  }
  [[nodiscard]] bool must_copy(int sequence, const layer_family& family, position_range added) const noexcept {
    return continues_block(added) && !pool_.is_writable(last_bundle(sequence, family));
  }

  [[nodiscard]] bool holds(int sequence, const layer_family& family, position_range range) const noexcept {
    const std::int32_t end = round_up(range.end, block_size_);
    return range.empty() || find(sequence, family, end) - find(sequence, family, range.begin) ==
                                end / block_size_ - range.begin / block_size_;
  }

  // A family's first group has the bundles' names; the tables of the others follow their chains.
  [[nodiscard]] std::int32_t size(int sequence, const layer_family& family) const noexcept {
    return tables_.size(family.first_group, sequence);
  }
  [[nodiscard]] table_entry entry(int sequence, const layer_family& family, std::int32_t index) const noexcept {
    return tables_.entry(family.first_group, sequence, index);
  }
  [[nodiscard]] block_id last_bundle(int sequence, const layer_family& family) const noexcept {
    return entry(sequence, family, size(sequence, family) - 1).block;
  }
  [[nodiscard, KVCACHE_NOINLINE]] std::int32_t find(int sequence, const layer_family& family,
                                                    std::int32_t position) const noexcept {
    return find_entry(tables_.view(family.first_group), sequence, position, block_size_);
  }
  [[KVCACHE_NOINLINE]] void resize(int sequence, const layer_family& family, std::int32_t entries) noexcept {
    for (int group = 0; group < family.groups; ++group) tables_.resize(family.first_group + group, sequence, entries);
  }
  [[KVCACHE_NOINLINE]] void set(int sequence, const layer_family& family, std::int32_t index,
                                table_entry value) noexcept {
    for (int group = 0; group < family.groups; ++group, value.block = pool_.next(value.block)) {
      tables_.set(family.first_group + group, sequence, index, value);
    }
  }

  std::vector<layer_family> families_;
  std::int32_t block_size_;
  int block_bits_;
  std::int32_t rewind_;
  std::int32_t row_entries_;
  fixed_array<retention_rule> rules_;  // [sequence]
  block_pool<Eviction, Allocator> pool_;
  table_store<Table> tables_;
};

}  // namespace kvcache::detail
