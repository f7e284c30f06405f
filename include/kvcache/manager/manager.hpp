#pragma once

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/alloc/free_list.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/eviction/orders.hpp"
#include "kvcache/manager/detail/batch_builder.hpp"
#include "kvcache/manager/detail/block_tables.hpp"
#include "kvcache/manager/detail/budget_keeper.hpp"
#include "kvcache/manager/detail/prefix_cursors.hpp"
#include "kvcache/manager/detail/request_record.hpp"
#include "kvcache/manager/detail/sequence_slots.hpp"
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
        held_(config, detail::bookkeeping::of(config, groups_), std::move(eviction)),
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
    if (prompt.size() < config_.prompts.min_tokens) return {miss_reason::too_short, 0};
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

    const std::int32_t end = options.is_deferred ? hit.tokens : end_of(hit);
    budgets_.make_room(sequences_.next_index(), detail::ceil_div(end, config_.block_size));
    detail::request_record request = record_of(prompt.size(), hit, options);
    const sequence_id id = start(hit, options, request.terms);
    requests_[static_cast<std::size_t>(id.index)] = std::move(request);
    held_.rule(id.index) = rules_.rule_for(options.budget);
    held_.grow(id.index, {hit.tokens, end});
    follow(id);
    sequences_.update(id, {.committed = hit.tokens, .prepared = hit.tokens, .reserved = end});
    if (!options.is_resumed) {
      ++totals_.requests;
      totals_.prompt_tokens += prompt.size();
      totals_.cached_tokens += static_cast<std::size_t>(hit.tokens);
    }
    return admission{id, static_cast<std::size_t>(hit.tokens), static_cast<std::size_t>(end - hit.tokens)};
  }

  /// Moves a sequence that is still reading its `prompt` past the tokens that have been cached since its admission,
  /// and returns its new length. All its tokens must be committed. One that has stopped caching stays where it is.
  std::size_t catch_up(sequence_id id, std::span<const token_id> prompt) {
    const std::int32_t length = committed_length(id, "cannot catch up sequence ");
    detail::request_record& request = request_of(id.index);
    detail::require(prompt.size() == request.prompt_tokens, "the prompt has ", prompt.size(), " tokens, but sequence ",
                    id.index, " was admitted with ", request.prompt_tokens);
    const auto done = static_cast<std::size_t>(length);
    if (done >= prompt.size() || !trails_.is_open(id.index)) return done;
    detail::require(trails_.ends_like(tree(), id.index, prompt.first(done)), "the prompt does not begin with the ",
                    length, " tokens of sequence ", id.index);

    const detail::prefix_hit hit = hit_ahead(id.index, prompt, length);
    if (hit.tokens <= length) return done;
    const detail::demand wanted = held_.to_skip(id.index, hit);
    if (!within_token_limit(wanted) || !held_.can_meet(wanted)) return done;
    budgets_.make_room(id.index, wanted.longest_row);
    read_clock();
    request.terms = inherited(request.terms, hit);
    held_.skip(id.index, length, hit);
    follow(id);
    adopt(id.index, hit, request.terms, request.is_resumed);
    follow(id);
    totals_.written_tokens += request.note_cached(detail::lesser(done, request.cache_up_to));
    totals_.cached_tokens += request.note_read(static_cast<std::size_t>(hit.tokens));
    sequences_.update(id, {hit.tokens, hit.tokens, hit.tokens});
    return static_cast<std::size_t>(hit.tokens);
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

  /// The same for several different sequences, in this order: for all of them, or for none.
  [[nodiscard]] bool reserve(std::span<const reservation> wanted) {
    sequences_.require_distinct(wanted);
    const auto added = [&](const reservation& each) {
      const std::int32_t reserved = sequences_.at(each.id).reserved;
      return position_range{reserved, extended(reserved, each.tokens)};
    };
    for (const reservation& each : wanted) static_cast<void>(added(each));  // which throws, if it is going to
    if (!grant(held_.to_grow_all(wanted, added))) return false;
    for (const reservation& each : wanted)
      budgets_.make_room(each.id.index, held_.to_grow(each.id.index, added(each)).longest_row);
    return std::all_of(wanted.begin(), wanted.end(),
                       [&](const reservation& each) { return reserve(each.id, each.tokens); });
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
  [[nodiscard]] std::int64_t max_masses(std::int64_t tokens = INT32_MAX) const noexcept {
    return budgets_.max_masses(tokens);
  }
  /// Its older name.
  [[nodiscard]] std::int64_t most_masses(std::int64_t tokens = INT32_MAX) const noexcept { return max_masses(tokens); }

  /// Declares that the sequence's next prepared tokens have these ids and are written in every layer.
  /// Full blocks become reusable by other requests, and blocks behind a window or over a budget are freed. While
  /// over a thousand blocks are still to be committed, that freeing may lag by an eighth of them.
  void commit(sequence_id id, std::span<const token_id> tokens) {
    detail::sequence_progress progress = sequences_.at(id);
    detail::require(std::ssize(tokens) <= progress.prepared - progress.committed, "cannot commit ", tokens.size(),
                    " tokens: sequence ", id.index, " has ", progress.prepared - progress.committed,
                    " prepared and not yet committed");
    read_clock();
    std::int32_t position = progress.committed - progress.committed % config_.block_size;
    const std::int32_t before = progress.committed;
    progress.committed += static_cast<std::int32_t>(tokens.size());
    for (; trails_.is_open(id.index); position += config_.block_size) {
      tokens = trails_.fill_tail(id.index, tokens);
      if (std::ssize(trails_.tail(id.index)) < config_.block_size) break;
      publish_tail(id.index, position);
    }
    if (const std::int32_t step = trim_interval(progress); step == 0 || before / step != progress.committed / step)
      trim(id, progress.committed);
    sequences_.update(id, progress);
  }

  /// A new sequence with the same tokens, all of which must be committed. The two share every block
  /// until one writes to it. Empty if there is no room for another sequence.
  [[nodiscard]] std::optional<sequence_id> fork(sequence_id parent) {
    const std::int32_t length = committed_length(parent, "cannot fork sequence ");
    const detail::demand wanted = held_.to_fork(parent.index);
    if (sequences_.full() || !grant(wanted)) return std::nullopt;
    budgets_.make_room(sequences_.next_index(), wanted.longest_row);
    const sequence_id child = sequences_.open(length);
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
    detail::require(held_.can_cut(id.index, end, end), "cannot truncate sequence ", id.index, " from ",
                    progress.committed, " to ", length,
                    " tokens: its window or budget has dropped tokens that it would need (limits.rewind is ",
                    config_.limits.rewind, ")");
    read_clock();
    held_.cut(id.index, end);
    request_of(id.index).note_cut(progress.committed, end);
    follow(id);
    if (end < progress.committed) trails_.rewind(tree(), id.index, progress.committed, end);
    if (trim_interval(progress) != 0) trim(id, detail::lesser(progress.committed, end));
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
    stop_publishing(id.index);
    held_.clear(id.index);
    follow(id);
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

  /// How far back `truncate` can go: to this length or any above, it is exact and does not throw.
  [[nodiscard]] std::size_t min_length(sequence_id id) const {
    const std::int32_t reserved = sequences_.at(id).reserved;
    std::int32_t low = 0;
    for (std::int32_t high = reserved; low < high;) {
      const std::int32_t middle = low + (high - low) / 2;
      if (held_.can_cut(id.index, middle, reserved)) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return static_cast<std::size_t>(low);
  }

  /// The most free and idle blocks that a request takes, if it is admitted now, reads its prompt in `options.chunk`s,
  /// and then grows a token at a time to `length`. Blocks of its hit count only if they are idle.
  [[nodiscard]] std::size_t blocks_needed(std::span<const token_id> prompt, std::size_t length,
                                          const request_options& options = {}) const {
    detail::require(options.chunk > 0, "chunk (0) must be at least 1");
    const detail::prefix_hit hit = lookup(prompt, options);
    const std::int32_t end = detail::greater(extended(0, length), hit.tokens);
    const auto prompt_end = static_cast<std::int32_t>(detail::lesser(prompt.size(), static_cast<std::size_t>(end)));
    const auto chunk =
        static_cast<std::int32_t>(detail::lesser(options.chunk, static_cast<std::size_t>(prompt_end - hit.tokens)));
    const detail::retention_rule rule = rules_.rule_for(options.budget);
    const std::int64_t to_admit = held_.to_adopt(hit, hit.tokens + chunk).blocks;
    const std::int64_t to_read = held_.blocks_to_reach(hit, rule, prompt_end, detail::greater(chunk, 1));
    const std::int64_t to_decode = held_.blocks_to_reach(hit, rule, end, 1);
    return static_cast<std::size_t>(detail::greater(to_admit, detail::greater(to_read, to_decode)));
  }

  /// The most that a live sequence takes besides what it has, on its way to `length`, if it commits before it reserves
  /// each `chunk`.
  [[nodiscard]] std::size_t blocks_needed(sequence_id id, std::size_t length, std::size_t chunk = SIZE_MAX) const {
    detail::require(chunk > 0, "chunk (0) must be at least 1");
    const position_range added{sequences_.at(id).reserved, extended(0, length)};
    if (added.empty()) return 0;
    chunk = detail::lesser(chunk, static_cast<std::size_t>(added.end - added.begin));
    return static_cast<std::size_t>(held_.blocks_to_reach(id.index, added, static_cast<std::int64_t>(chunk)));
  }

  /// The blocks that `release` would make free or idle: those that nothing else uses. Until `prepare` has made the
  /// copies that are due, it may be a few more.
  [[nodiscard]] std::size_t blocks_freed_by(sequence_id id) const {
    static_cast<void>(sequences_.at(id));
    return static_cast<std::size_t>(held_.own_blocks(id.index));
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

  /// The sequence's length. Throws `refusal` unless all its tokens are committed.
  [[nodiscard]] std::int32_t committed_length(sequence_id id, const char* refusal) const {
    const detail::sequence_progress& progress = sequences_.at(id);
    detail::require(progress.reserved == progress.committed, refusal, id.index, ": commit or truncate its ",
                    progress.reserved - progress.committed, " uncommitted tokens first");
    return progress.committed;
  }

  /// Frees the blocks that are behind a window or over a budget.
  void trim(sequence_id id, std::int32_t length) noexcept {
    held_.slide(id.index, length);
    follow(id);
    if (const std::int64_t dropped = budgets_.trim(held_, id.index, length); dropped > 0) {
      stop_publishing(id.index);
      totals_.dropped_blocks += static_cast<std::uint64_t>(dropped);
    }
  }

  /// The tokens between two trims, or 0 for one at every commit. A trim moves the whole table row, so one for each
  /// small commit of a huge chunk would take quadratic time.
  [[nodiscard]] std::int32_t trim_interval(const detail::sequence_progress& progress) const noexcept {
    const std::int32_t uncommitted = progress.reserved - progress.committed;
    return uncommitted <= 1024 * config_.block_size
               ? 0
               : static_cast<std::int32_t>(std::bit_floor(static_cast<std::uint32_t>(uncommitted)) / 8);
  }

  /// The part of a prompt that a hit may cover.
  [[nodiscard]] std::span<const token_id> reusable(std::span<const token_id> prompt,
                                                   const detail::retention_rule& rule) const noexcept {
    return prompt.first(detail::lesser(detail::greater(prompt.size(), 1) - 1,
                                       static_cast<std::size_t>(rule.longest_hit(config_.block_size))));
  }

  /// The hit, or none if it is too short. The prompt's last token counts, since it may well be cached.
  [[nodiscard]] detail::prefix_hit if_long_enough(detail::prefix_hit hit, std::size_t prompt_tokens) const noexcept {
    const auto tokens = static_cast<std::size_t>(hit.tokens);
    return tokens + (tokens + 1 == prompt_tokens ? 1 : 0) >= config_.prompts.min_tokens ? hit : detail::prefix_hit{};
  }

  [[nodiscard]] detail::prefix_hit longest_hit(std::span<const token_id> prompt, const request_options& options,
                                               std::int64_t time) const {
    const detail::prompt_ref asked = detail::prompt_of(reusable(prompt, rules_.rule_for(options.budget)), options);
    return prefixes().longest_hit(asked, {.last = prefixes().tree().find_root(asked.scope)}, time);
  }

  [[nodiscard]] detail::prefix_hit lookup(std::span<const token_id> prompt, const request_options& options) const {
    return if_long_enough(longest_hit(prompt, options, now()), prompt.size());
  }

  /// The longest hit that goes on from a sequence's full blocks. It ends inside a block only if there is room to copy
  /// that and read the rest, since the sequence may have no room later to give way.
  [[nodiscard]] detail::prefix_hit hit_ahead(int sequence, std::span<const token_id> prompt, std::int32_t length) {
    const detail::request_record& request = request_of(sequence);
    detail::prompt_ref asked{{}, reusable(prompt, held_.rule(sequence)), {}};
    if (request.media) asked.media = request.media->ranges;
    const detail::prefix_hit from{length - length % config_.block_size, trails_.tip(sequence)};
    detail::prefix_hit hit = prefixes().longest_hit(asked, from, now());
    if (const std::int32_t partial = hit.tokens % config_.block_size;
        partial != 0 && hit.tokens > length &&
        held_.to_adopt(hit, extended(0, prompt.size())).blocks > held_.pool().available_blocks()) {
      asked.tokens = asked.tokens.first(static_cast<std::size_t>(hit.tokens - partial));
      hit = prefixes().longest_hit(asked, from, now());
    }
    return if_long_enough(hit, prompt.size());
  }

  /// A request that asks for no time to live takes that of the last block which it shares whole.
  [[nodiscard]] detail::caching_terms inherited(detail::caching_terms terms, detail::prefix_hit hit) const noexcept {
    if (terms.time_to_live != 0 || hit.tokens == 0) return terms;
    const block_id last = prefixes().bundle_at(prefixes().last_whole(hit), held_.families().front());
    if (last != detail::no_block) terms.time_to_live = prefixes().queue().terms_of(last).time_to_live;
    return terms;
  }

  /// Does all that can throw in taking on a request's terms and media.
  [[nodiscard, KVCACHE_NOINLINE]] detail::request_record record_of(std::size_t prompt_tokens, detail::prefix_hit hit,
                                                                   const request_options& options) {
    const detail::caching_terms terms = inherited({options.time_to_live.count(), options.priority}, hit);
    held_.pool().prefixes().queue().expect(terms);
    read_clock();
    if (!options.media.empty()) tree().allow_media();
    const bool is_cached = !options.do_not_cache && prompt_tokens >= config_.prompts.min_tokens;
    return {.prompt_tokens = prompt_tokens,
            .read_tokens = static_cast<std::size_t>(hit.tokens),
            .cached_end = static_cast<std::size_t>(hit.tokens),
            .cache_up_to = is_cached ? options.cache_up_to : 0,
            .do_not_cache = options.do_not_cache,
            .is_resumed = options.is_resumed,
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

  void adopt(int sequence, detail::prefix_hit hit, detail::caching_terms terms, bool is_resumed) noexcept {
    held_.adopt(sequence, hit, terms, is_resumed);
    trails_.move_into(tree(), sequence, hit.last, (hit.tokens - 1) % config_.block_size + 1);
  }

  sequence_id start(detail::prefix_hit hit, const request_options& options, detail::caching_terms terms) {
    if (hit.tokens > 0) {
      const sequence_id id = sequences_.open(hit.tokens);
      adopt(id.index, hit, terms, options.is_resumed);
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
    // No hit goes past the policy's budget, so later blocks would only crowd the tree.
    const std::int32_t useful =
        detail::lesser(held_.rule(sequence).exact_length(), rules_.usual().longest_hit(config_.block_size) + 1);
    if (end > request.cache_up_to || std::cmp_greater(end, useful)) return stop_publishing(sequence);

    auto& cached = held_.pool().prefixes();
    const detail::node_id parent = trails_.tip(sequence);
    const detail::block_key key = request.key_at(position, tail);
    // Tokens that the sequence itself took back are no other request's.
    if (position >= request.truncated_from && cached.note_branch(parent, key, request.is_resumed))
      request.rewrites_answers = true;
    if (!request.is_resumed &&
        request.prompt_tokens - static_cast<std::size_t>(position) < static_cast<std::size_t>(config_.block_size))
      cached.mark(parent, request.rewrites_answers ? detail::rewritten_prompt_end : detail::prompt_end);

    const detail::node_id node = held_.pool().node_to_publish(parent, key, request.media, request.terms);
    if (node == detail::no_node) return stop_publishing(sequence);
    if (tree().tokens(node).size() == tail.size()) {
      held_.publish(sequence, position, node, request.terms);
      totals_.written_tokens += request.note_cached(end);
    }
    trails_.move_to(tree(), sequence, node);
  }

  /// The conversation's next turn will go on from the last block that the sequence has published.
  void stop_publishing(int sequence) noexcept {
    held_.pool().prefixes().mark(trails_.tip(sequence), detail::sequence_end);
    trails_.close(tree(), sequence);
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
