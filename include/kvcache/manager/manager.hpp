#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/alloc/free_list.hpp"
#include "kvcache/core/arithmetic.hpp"
#include "kvcache/core/compiler.hpp"
#include "kvcache/eviction/orders.hpp"
#include "kvcache/manager/batch_builder.hpp"
#include "kvcache/manager/budget_keeper.hpp"
#include "kvcache/manager/holdings.hpp"
#include "kvcache/manager/request_record.hpp"
#include "kvcache/manager/sequence_slots.hpp"
#include "kvcache/manager/token_trails.hpp"
#include "kvcache/table/flat_table.hpp"

namespace kvcache {
namespace detail {
template <class Manager>
class transfer_port;
}  // namespace detail

/// Decides which block holds which tokens, and never sees their bytes. A token is *reserved*, then
/// *prepared* into a batch, and *committed* once every layer has written it.
///
/// Having no room is a result; misuse throws `usage_error`. Either way nothing has changed. One
/// thread at a time may call a manager.
template <eviction_policy Eviction = lru, block_allocator Allocator = free_list, block_table Table = flat_table>
class manager {
 public:
  using table_type = detail::group_table_of<Table>;

  [[KVCACHE_COLD]] explicit manager(const manager_config& config, Eviction eviction = {})
      : config_(detail::validated(config)),
        groups_(config.model, config.staging_parts, detail::layers_apart(eviction)),
        rules_(eviction, config),
        budgets_(eviction, config, families_of(groups_), rules_.usual()),
        held_(config, groups_, std::move(eviction)),
        sequences_(config.limits.sequences),
        trails_(config.limits.sequences, config.block_size),
        requests_(static_cast<std::size_t>(config.limits.sequences)) {
    plan_.mass_groups = budgets_.mass_groups();
  }

  /// How many tokens of the prompt are cached. Never all: the last is needed for its logits.
  [[nodiscard]] std::size_t probe(std::span<const token_id> prompt, const request_options& options = {}) const {
    return static_cast<std::size_t>(lookup(prompt, options).tokens);
  }

  /// Why no more of the prompt is cached. Ask before `admit`. It tells only of requests with the same salt and
  /// adapter.
  [[nodiscard]] cache_miss explain(std::span<const token_id> prompt, const request_options& options = {}) const {
    const std::int64_t time = now();
    const detail::prefix_hit hit = longest_hit(prompt, options, time);
    if (prompt.size() < config_.prompts.least_tokens) return {miss_reason::too_short, 0};
    return prefixes().explain(detail::prompt_of(prompt, options), hit.tokens, time);
  }

  /// Starts a sequence on the longest cached prefix of `prompt`, and reserves the rest or a chunk of
  /// it. Empty if there is no room.
  [[nodiscard]] std::optional<admission> admit(std::span<const token_id> prompt, const request_options& options = {}) {
    detail::require(options.chunk > 0, "chunk (0) must be at least 1");
    const auto end_of = [&](detail::prefix_hit hit) {
      return extended(hit.tokens, detail::lesser(options.chunk, prompt.size() - static_cast<std::size_t>(hit.tokens)));
    };
    detail::prefix_hit hit = lookup(prompt, options);
    // A hit that ends inside a block needs room for a copy, and a window's blocks may outweigh a cold
    // start. Reuse must not keep out a request that fits without it.
    for (bool is_granted = grant(held_.to_adopt(hit, end_of(hit))); !is_granted;) {
      if (hit.tokens == 0) return std::nullopt;
      const std::int32_t partial = hit.tokens % config_.block_size;
      hit = lookup(prompt.first(partial != 0 ? static_cast<std::size_t>(hit.tokens - partial) + 1 : 0), options);
      const detail::demand wanted = held_.to_adopt(hit, end_of(hit));
      is_granted = within_token_limit(wanted) && held_.can_meet(wanted);
    }
    if (sequences_.full()) return std::nullopt;

    const std::int32_t end = end_of(hit);
    budgets_.make_room(sequences_.next_index(), detail::ceil_div(end, config_.block_size));
    detail::request_record request = record_of(prompt.size(), hit, options);
    const sequence_id id = start(hit, options, request.terms);
    requests_[static_cast<std::size_t>(id.index)] = std::move(request);
    held_.rule(id.index) = rules_.rule_for(options.budget);
    held_.grow(id.index, {hit.tokens, end});
    follow(id);
    sequences_.update(id, {.committed = hit.tokens, .prepared = hit.tokens, .reserved = end});
    ++totals_.requests;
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
    if (wanted.blocks > 0) read_clock();
    held_.grow(id.index, added);
    if (wanted.blocks > 0) follow(id);
    progress.reserved = added.end;
    sequences_.update(id, progress);
    return true;
  }

  /// Makes a batch of all tokens reserved since the last one, and frees the blocks that have expired. The plan is
  /// valid until the next call.
  const step_plan& prepare() {
    read_clock();
    while (held_.pool().expire_one()) {
    }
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
    read_clock();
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
    request_of(child.index) = request_of(parent.index);
    request_of(child.index).is_fork = true;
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
    read_clock();
    held_.cut(id.index, end);
    request_of(id.index).note_cut(end);
    follow(id);
    if (end < progress.committed) trails_.rewind(tree(), id.index, progress.committed, end);
    sequences_.update(id, {detail::lesser(progress.committed, end), detail::lesser(progress.prepared, end), end});
    return static_cast<std::size_t>(end);
  }

  /// Ends the sequence. Its committed tokens stay cached until their blocks are needed.
  prompt_usage release(sequence_id id) {
    const std::int32_t committed = sequences_.at(id).committed;
    read_clock();
    const std::int32_t position = committed - committed % config_.block_size;
    if (config_.staging_parts == 0 && !trails_.tail(id.index).empty() && held_.owns(id.index, position))
      publish_tail(id.index, position);
    const detail::request_record request = std::exchange(request_of(id.index), {});
    const std::size_t prompt_tokens = detail::lesser(request.prompt_tokens, static_cast<std::size_t>(committed));
    held_.finish(id.index, committed - static_cast<std::int32_t>(prompt_tokens));
    held_.cut(id.index, 0);
    follow(id);
    trails_.close(tree(), id.index);
    sequences_.close(id);
    return request.usage();
  }

  /// Forgets every cached token, for when the weights have changed. Live sequences go on, but cache nothing more.
  void invalidate() noexcept {
    for (int sequence = 0; sequence < config_.limits.sequences; ++sequence) trails_.close(tree(), sequence);
    held_.pool().unpublish_all();
    ++invalidations_;
  }

  /// The sequence's usage so far. A last block that is not full is cached only by `release`. A fork has none.
  [[nodiscard]] prompt_usage usage(sequence_id id) const {
    static_cast<void>(sequences_.at(id));
    return requests_[static_cast<std::size_t>(id.index)].usage();
  }

  /// Replaces `events` with those since the last call. If more came than `prompts.events`, it returns false, and
  /// `events` instead has one for each block that is cached now, in no order: a router should start again from those.
  [[nodiscard]] bool take_events(std::vector<cache_event>& events) {
    detail::require(prefixes().events().is_on(), "take_events needs prompts.events, which is 0");
    if (held_.pool().prefixes().events().take(events)) return true;
    events.clear();
    prefixes().list_stored(events);
    return false;
  }

  /// The sequence's committed tokens, dropped ones included.
  [[nodiscard]] std::size_t length(sequence_id id) const {
    return static_cast<std::size_t>(sequences_.at(id).committed);
  }

  /// Whether one sequence, alone in the pool, can reach `tokens` if it commits after every `chunk`.
  /// `budget` is that of its request.
  [[nodiscard]] bool fits(std::size_t tokens, std::size_t chunk = SIZE_MAX, std::int32_t budget = 0) const {
    detail::require(chunk > 0, "chunk (0) must be at least 1");
    const detail::retention_rule rule = rules_.rule_for(budget);
    if (tokens > detail::longest_sequence) return false;
    const detail::demand peak =
        held_.peak(rule, static_cast<std::int64_t>(tokens), static_cast<std::int64_t>(detail::lesser(chunk, tokens)));
    return std::cmp_less_equal(peak.blocks, config_.blocks) && within_token_limit(peak);
  }

  [[nodiscard]] cache_statistics statistics() const noexcept {
    cache_statistics all = totals_;
    all.blocks = config_.blocks;
    all.free_blocks = static_cast<std::size_t>(held_.pool().free_blocks());
    all.idle_blocks = static_cast<std::size_t>(held_.pool().prefixes().idle_blocks());
    all.used_blocks = all.blocks - all.free_blocks - all.idle_blocks;
    all.sequences = static_cast<std::size_t>(sequences_.live());
    all.reclaimed_blocks = held_.pool().reclaimed_blocks();
    all.expired_blocks = held_.pool().expired_blocks();
    all.lost_events = prefixes().events().lost();
    return all;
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
  friend class detail::transfer_port<manager>;

  [[nodiscard]] const detail::prefix_cache<Eviction>& prefixes() const noexcept { return held_.pool().prefixes(); }
  [[nodiscard]] detail::request_record& request_of(int sequence) noexcept {
    return requests_[static_cast<std::size_t>(sequence)];
  }
  [[nodiscard]] detail::prefix_tree& tree() noexcept { return held_.pool().prefixes().tree(); }

  void follow(sequence_id id) noexcept { budgets_.follow(held_, id.index); }

  /// The clock is not read until a request has asked for a time to live.
  [[nodiscard, KVCACHE_NOINLINE]] std::int64_t now() const {
    if (!prefixes().queue().needs_time()) return 0;
    const auto& clock = config_.prompts.clock;
    return std::chrono::nanoseconds(clock ? clock() : std::chrono::steady_clock::now().time_since_epoch()).count();
  }
  void read_clock() { held_.pool().prefixes().queue().set_time(now()); }

  [[nodiscard]] detail::prefix_hit longest_hit(std::span<const token_id> prompt, const request_options& options,
                                               std::int64_t time) const {
    const std::int32_t longest = rules_.rule_for(options.budget).longest_hit(config_.block_size);
    const std::size_t reusable =
        detail::lesser(std::max<std::size_t>(prompt.size(), 1) - 1, static_cast<std::size_t>(longest));
    return prefixes().longest_hit(detail::prompt_of(prompt.first(reusable), options), time);
  }

  /// The prompt's last token counts toward the least length, since it may well be cached.
  [[nodiscard]] detail::prefix_hit lookup(std::span<const token_id> prompt, const request_options& options) const {
    const detail::prefix_hit hit = longest_hit(prompt, options, now());
    const auto tokens = static_cast<std::size_t>(hit.tokens);
    return tokens + (tokens + 1 == prompt.size() ? 1 : 0) >= config_.prompts.least_tokens ? hit : detail::prefix_hit{};
  }

  /// Does all that can throw in taking on a request's terms and media.
  [[nodiscard, KVCACHE_NOINLINE]] detail::request_record record_of(std::size_t prompt_tokens, detail::prefix_hit hit,
                                                                   const request_options& options) {
    auto& queue = held_.pool().prefixes().queue();
    detail::caching_terms terms{options.time_to_live.count(), options.priority};
    const block_id last =
        hit.tokens > 0 ? prefixes().bundle_at(prefixes().last_whole(hit), held_.families().front()) : detail::no_block;
    if (terms.time_to_live == 0 && last != detail::no_block) terms.time_to_live = queue.terms_of(last).time_to_live;
    queue.expect(terms);
    read_clock();
    if (!options.media.empty()) tree().allow_media();
    const bool is_cached = !options.do_not_cache && prompt_tokens >= config_.prompts.least_tokens;
    return {.prompt_tokens = prompt_tokens,
            .read_tokens = static_cast<std::size_t>(hit.tokens),
            .cached_end = static_cast<std::size_t>(hit.tokens),
            .cache_up_to = is_cached ? options.cache_up_to : 0,
            .do_not_cache = options.do_not_cache,
            .terms = terms,
            .media = detail::own(options.media)};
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

  [[nodiscard]] bool grant(const detail::demand& wanted) {
    detail::require(within_token_limit(wanted), "the sequence would hold ", wanted.longest_row, " blocks of ",
                    config_.block_size, " tokens, which is more than limits.tokens (", config_.limits.tokens, ")");
    const bool has_room = held_.can_meet(wanted);
    if (!has_room) ++shortages_;
    return has_room;
  }

  sequence_id start(detail::prefix_hit hit, const request_options& options, detail::caching_terms terms) {
    if (hit.tokens > 0) {
      const sequence_id id = sequences_.open(hit.tokens);
      held_.adopt(id.index, hit, terms);
      trails_.move_into(tree(), id.index, hit.last, (hit.tokens - 1) % config_.block_size + 1);
      return id;
    }
    if (options.do_not_cache) return sequences_.open(0);
    held_.pool().make_room_for_node();
    const detail::node_id root = tree().root({options.salt, options.adapter});
    const sequence_id id = sequences_.open(0);
    trails_.move_to(tree(), id.index, root);
    return id;
  }

  /// Publishes the block that starts at `position`, and moves the sequence's trail past it.
  void publish_tail(int sequence, std::int32_t position) noexcept {
    const auto tail = trails_.tail(sequence);
    detail::request_record& request = request_of(sequence);
    const std::size_t end = static_cast<std::size_t>(position) + tail.size();
    detail::node_id node = detail::no_node;
    // No hit goes past the policy's budget, so later blocks would only crowd the tree.
    const std::int32_t useful =
        detail::lesser(held_.rule(sequence).exact_length(), rules_.usual().longest_hit(config_.block_size) + 1);
    if (end <= request.cache_up_to && std::cmp_less_equal(end, useful))
      node = held_.pool().node_to_publish(trails_.tip(sequence), request.key_at(position, tail), request.media);
    if (node != detail::no_node) {
      held_.publish(sequence, position, node, request.terms);
      totals_.written_tokens += request.note_cached(end);
    }
    trails_.move_to(tree(), sequence, node);
  }

  manager_config config_;
  layer_groups groups_;
  detail::retention_rules rules_;
  detail::budget_keeper<Eviction> budgets_;
  detail::holdings<Eviction, Allocator, Table> held_;
  detail::sequence_slots sequences_;
  detail::token_trails trails_;
  std::vector<detail::request_record> requests_;  // [sequence]
  std::uint64_t invalidations_ = 0;
  std::uint64_t shortages_ = 0;  // which tell the tiers to give blocks back
  step_plan plan_;
  cache_statistics totals_;
};

}  // namespace kvcache
