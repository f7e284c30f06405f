#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "kvcache/alloc/free_list.hpp"
#include "kvcache/eviction/orders.hpp"
#include "kvcache/manager/batch_builder.hpp"
#include "kvcache/manager/budget_keeper.hpp"
#include "kvcache/manager/holdings.hpp"
#include "kvcache/manager/requests.hpp"
#include "kvcache/manager/sequence_slots.hpp"
#include "kvcache/manager/token_trails.hpp"
#include "kvcache/table/flat_table.hpp"

namespace kvcache {

/// Decides which block holds which tokens, and never sees their bytes. A token is *reserved*, then
/// *prepared* into a batch, and *committed* once every layer has written it.
///
/// Having no room is a result; misuse throws `usage_error`. Either way nothing has changed. One
/// thread at a time may call a manager.
template <eviction_policy Eviction = lru, block_allocator Allocator = free_list, block_table Table = flat_table>
class manager {
 public:
  using table_type = detail::group_table_of<Table>;

  explicit manager(const manager_config& config, Eviction eviction = {})
      : config_(detail::validated(config)),
        groups_(config.model, config.staging_parts, detail::layers_apart(eviction)),
        rules_(eviction, config),
        budgets_(eviction, config, families_of(groups_), rules_.usual()),
        held_(config, groups_, std::move(eviction)),
        sequences_(config.limits.sequences),
        trails_(config.limits.sequences, config.block_size) {
    plan_.mass_groups = budgets_.mass_groups();
  }

  /// How many tokens of the prompt are cached. Never all: the last is needed for its logits.
  [[nodiscard]] std::size_t probe(std::span<const token_id> prompt, const request_options& options = {}) const {
    return static_cast<std::size_t>(lookup(prompt, options).tokens);
  }

  /// Starts a sequence on the longest cached prefix of `prompt`, and reserves the rest or a chunk of
  /// it. Empty if there is no room.
  [[nodiscard]] std::optional<admission> admit(std::span<const token_id> prompt, const request_options& options = {}) {
    detail::require(options.chunk > 0, "chunk (0) must be at least 1");
    const auto end_of = [&](detail::prefix_hit hit) {
      return extended(hit.tokens, std::min(options.chunk, prompt.size() - static_cast<std::size_t>(hit.tokens)));
    };
    detail::prefix_hit hit = lookup(prompt, options);
    // A hit that ends inside a block needs room for a copy, and a window's blocks may outweigh a cold
    // start. Reuse must not keep out a request that fits without it.
    while (!grant(held_.to_adopt(hit, end_of(hit)))) {
      if (hit.tokens == 0) return std::nullopt;
      const std::int32_t partial = hit.tokens % config_.block_size;
      hit = lookup(prompt.first(partial != 0 ? static_cast<std::size_t>(hit.tokens - partial) + 1 : 0), options);
    }
    if (sequences_.full()) return std::nullopt;

    const std::int32_t end = end_of(hit);
    budgets_.make_room(sequences_.next_index(), detail::ceil_div(end, config_.block_size));
    const sequence_id id = start(hit, options);
    held_.rule(id.index) = rules_.rule_for(options.budget);
    held_.grow(id.index, {hit.tokens, end});
    follow(id);
    sequences_.update(id, {.committed = hit.tokens, .prepared = hit.tokens, .reserved = end});
    totals_.prompt_tokens += prompt.size();
    totals_.cached_tokens += static_cast<std::size_t>(hit.tokens);
    return admission{id, static_cast<std::size_t>(hit.tokens), static_cast<std::size_t>(end - hit.tokens)};
  }

  /// Adds `tokens` to the sequence's part of the next batch, even while an earlier batch is still to
  /// be committed. False if there is no room.
  [[nodiscard]] bool reserve(sequence_id id, std::size_t tokens) {
    detail::sequence_progress progress = sequences_.at(id);
    const position_range added{progress.reserved, extended(progress.reserved, tokens)};
    const detail::demand wanted = held_.to_grow(id.index, added);
    if (!grant(wanted)) return false;
    budgets_.make_room(id.index, wanted.longest_row);
    held_.grow(id.index, added);
    if (wanted.blocks > 0) follow(id);
    progress.reserved = added.end;
    sequences_.update(id, progress);
    return true;
  }

  /// Makes a batch of all tokens reserved since the last one. The plan is valid until the next call.
  const step_plan& prepare() {
    detail::list_tokens(plan_, sequences_, held_.rules());
    budgets_.ask(held_, plan_);
    detail::list_slots(plan_, held_.tables().view(0), groups_.size(), config_.block_size);
    held_.tables().take_edits(plan_.table_edits);
    held_.pool().take_copies(plan_.copies);
    sequences_.mark_all_prepared();
    totals_.copied_blocks += plan_.copies.size();
    return plan_;
  }

  /// What the latest `prepare` returned.
  [[nodiscard]] const step_plan& plan() const noexcept { return plan_; }

  /// Tells a budget what `attend` left in the `block_mass` of a plan: the latest, or a copy of an earlier one.
  /// Call it before that plan's commits if you can. A cache does this itself.
  void observe(const step_plan& plan, std::span<const float> block_mass) {
    detail::require(std::ssize(block_mass) >= plan.masses, "block_mass has ", block_mass.size(),
                    " values, but the plan asks for ", plan.masses);
    std::span<const std::int32_t> starts = plan.mass_positions;
    for (std::size_t index = 0; index < plan.rows.size() && plan.masses > 0; ++index) {
      const batch_row& row = plan.rows[index];
      if (sequences_.is_live(plan.sequences[index])) budgets_.observe(held_, row, starts, block_mass);
      starts = starts.subspan(static_cast<std::size_t>(std::int64_t{row.mass.entries} * plan.mass_groups));
    }
  }

  /// The largest `masses` of a plan with up to `tokens`.
  [[nodiscard]] std::int64_t most_masses(std::int64_t tokens = INT32_MAX) const noexcept {
    return budgets_.most_masses(tokens);
  }

  /// Declares that the sequence's next prepared tokens have these ids and are written in every layer.
  /// Full blocks become reusable by other requests, and blocks behind a window or over a budget are freed.
  void commit(sequence_id id, std::span<const token_id> tokens) {
    detail::sequence_progress progress = sequences_.at(id);
    detail::require(std::ssize(tokens) <= progress.prepared - progress.committed, "cannot commit ", tokens.size(),
                    " tokens: sequence ", id.index, " has ", progress.prepared - progress.committed,
                    " prepared and not yet committed");
    std::int32_t position = progress.committed - progress.committed % config_.block_size;
    progress.committed += static_cast<std::int32_t>(tokens.size());
    for (; trails_.is_open(id.index); position += config_.block_size) {
      tokens = trails_.fill_tail(id.index, tokens);
      if (std::ssize(trails_.tail(id.index)) < config_.block_size) break;
      publish_tail(id.index, position);
    }
    held_.slide(id.index, progress.committed);
    follow(id);
    if (const std::int64_t dropped = budgets_.trim(held_, id.index, progress.committed); dropped > 0) {
      trails_.close(tree(), id.index);
      totals_.dropped_blocks += static_cast<std::uint64_t>(dropped);
    }
    sequences_.update(id, progress);
  }

  /// A new sequence with the same tokens, all of which must be committed. The two share every block
  /// until one writes to it. Empty if there is no room for another sequence.
  [[nodiscard]] std::optional<sequence_id> fork(sequence_id parent) {
    const detail::sequence_progress progress = sequences_.at(parent);
    detail::require(progress.reserved == progress.committed, "cannot fork sequence ", parent.index,
                    ": commit or truncate its ", progress.reserved - progress.committed, " uncommitted tokens first");
    const detail::demand wanted = held_.to_fork(parent.index);
    if (sequences_.full() || !grant(wanted)) return std::nullopt;
    budgets_.make_room(sequences_.next_index(), wanted.longest_row);
    const sequence_id child = sequences_.open(progress.committed);
    held_.fork(parent.index, child.index);
    budgets_.fork(parent.index, child.index);
    trails_.move_to(tree(), child.index, trails_.tip(parent.index), trails_.tail(parent.index));
    return child;
  }

  /// Keeps the first `length` tokens and drops the rest, whether committed or only reserved. Returns the
  /// new length: with staged keys, going back further than `limits.rewind` may round down to a block.
  std::size_t truncate(sequence_id id, std::size_t length) {
    const detail::sequence_progress progress = sequences_.at(id);
    detail::require(std::cmp_less_equal(length, progress.reserved), "cannot truncate sequence ", id.index, " to ",
                    length, " tokens: it has ", progress.reserved);
    const std::int32_t end = held_.cut_point(id.index, static_cast<std::int32_t>(length));
    detail::require(held_.can_cut(id.index, end), "cannot truncate sequence ", id.index, " from ", progress.committed,
                    " to ", length,
                    " tokens: its window or budget has dropped tokens that it would need (limits.rewind is ",
                    config_.limits.rewind, ")");
    held_.cut(id.index, end);
    follow(id);
    if (end < progress.committed) trails_.rewind(tree(), id.index, progress.committed, end);
    sequences_.update(id, {std::min(progress.committed, end), std::min(progress.prepared, end), end});
    return static_cast<std::size_t>(end);
  }

  /// Ends the sequence. Its committed tokens stay cached until their blocks are needed.
  void release(sequence_id id) {
    const std::int32_t committed = sequences_.at(id).committed;
    const std::int32_t position = committed - committed % config_.block_size;
    if (config_.staging_parts == 0 && !trails_.tail(id.index).empty() && held_.owns(id.index, position))
      publish_tail(id.index, position);
    held_.cut(id.index, 0);
    follow(id);
    trails_.close(tree(), id.index);
    sequences_.close(id);
  }

  /// The sequence's committed tokens, dropped ones included.
  [[nodiscard]] std::size_t length(sequence_id id) const {
    return static_cast<std::size_t>(sequences_.at(id).committed);
  }

  /// Whether one sequence, alone in the pool, can reach `tokens` if it commits after every `chunk`.
  /// `budget` is that of its request.
  [[nodiscard]] bool fits(std::size_t tokens, std::size_t chunk = SIZE_MAX, std::int32_t budget = 0) const {
    const detail::retention_rule rule = rules_.rule_for(budget);
    if (tokens > detail::longest_sequence) return false;
    const detail::demand peak =
        held_.peak(rule, static_cast<std::int64_t>(tokens), static_cast<std::int64_t>(std::min(chunk, tokens)));
    return std::cmp_less_equal(peak.blocks, config_.blocks) && within_token_limit(peak);
  }

  [[nodiscard]] cache_statistics statistics() const noexcept {
    cache_statistics now = totals_;
    now.blocks = config_.blocks;
    now.free_blocks = static_cast<std::size_t>(held_.pool().free_blocks());
    now.idle_blocks = static_cast<std::size_t>(held_.pool().prefixes().idle_blocks());
    now.used_blocks = now.blocks - now.free_blocks - now.idle_blocks;
    now.sequences = static_cast<std::size_t>(sequences_.live());
    now.reclaimed_blocks = held_.pool().reclaimed_blocks();
    return now;
  }

  [[nodiscard]] const layer_groups& groups() const noexcept { return groups_; }

  /// A group's block table as it is now. A sequence's row is its `index`.
  [[nodiscard]] table_type table(int group = 0) const {
    detail::require_between("group", group, 0, groups_.size() - 1);
    return held_.tables().view(group);
  }

  /// For a back end that keeps its own copy of the tables: the words it needs, zero at first, and
  /// group 0's table in such a copy, to which it applies each plan's `table_edits`.
  [[nodiscard]] std::int64_t table_words() const noexcept { return held_.tables().words(); }
  [[nodiscard]] table_type table_in(const std::int32_t* words) const noexcept { return held_.tables().view(0, words); }

 private:
  [[nodiscard]] detail::prefix_tree& tree() noexcept { return held_.pool().prefixes().tree(); }

  void follow(sequence_id id) noexcept { budgets_.follow(held_, id.index); }

  [[nodiscard]] detail::prefix_hit lookup(std::span<const token_id> prompt, const request_options& options) const {
    const std::int32_t longest = rules_.rule_for(options.budget).longest_hit(config_.block_size);
    if (prompt.empty()) return {};
    const std::size_t reusable = std::min(prompt.size() - 1, static_cast<std::size_t>(longest));
    return held_.pool().prefixes().longest_hit({options.salt, options.adapter}, prompt.first(reusable));
  }

  [[nodiscard]] static std::int32_t extended(std::int32_t length, std::size_t tokens) {
    detail::require(std::cmp_less_equal(tokens, detail::longest_sequence - length), "cannot add ", tokens,
                    " tokens to ", length, ": a sequence's positions end at ", detail::longest_sequence);
    return length + static_cast<std::int32_t>(tokens);
  }

  [[nodiscard]] bool within_token_limit(const detail::demand& wanted) const noexcept {
    return config_.limits.tokens == 0 ||
           wanted.longest_row <= detail::ceil_div(config_.limits.tokens, config_.block_size);
  }

  [[nodiscard]] bool grant(const detail::demand& wanted) const {
    detail::require(within_token_limit(wanted), "the sequence would hold ", wanted.longest_row, " blocks of ",
                    config_.block_size, " tokens, which is more than limits.tokens (", config_.limits.tokens, ")");
    return held_.can_meet(wanted);
  }

  sequence_id start(detail::prefix_hit hit, const request_options& options) {
    if (hit.tokens > 0) {
      const sequence_id id = sequences_.open(hit.tokens);
      held_.adopt(id.index, hit);
      trails_.move_into(tree(), id.index, hit.last, (hit.tokens - 1) % config_.block_size + 1);
      return id;
    }
    held_.pool().make_room_for_node();
    const detail::node_id root = tree().root({options.salt, options.adapter});
    const sequence_id id = sequences_.open(0);
    trails_.move_to(tree(), id.index, root);
    return id;
  }

  /// Publishes the block that starts at `position`, and moves the sequence's trail past it.
  void publish_tail(int sequence, std::int32_t position) noexcept {
    const auto tail = trails_.tail(sequence);
    const bool is_exact = position + std::ssize(tail) <= held_.rule(sequence).exact_length();
    const detail::node_id node = is_exact ? held_.pool().node_to_publish(trails_.tip(sequence), tail) : detail::no_node;
    if (node != detail::no_node) held_.publish(sequence, position, node);
    trails_.move_to(tree(), sequence, node);
  }

  manager_config config_;
  layer_groups groups_;
  detail::retention_rules rules_;
  detail::budget_keeper<Eviction> budgets_;
  detail::holdings<Eviction, Allocator, Table> held_;
  detail::sequence_slots sequences_;
  detail::token_trails trails_;
  step_plan plan_;
  cache_statistics totals_;
};

}  // namespace kvcache
