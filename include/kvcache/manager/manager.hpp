#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/alloc/free_list.hpp"
#include "kvcache/eviction/orders.hpp"
#include "kvcache/manager/detail/batch_builder.hpp"
#include "kvcache/manager/detail/manager_transfers.hpp"
#include "kvcache/table/flat_table.hpp"

namespace kvcache {

/// Decides which block holds which tokens, and never sees their bytes. A token is *reserved*, then
/// *prepared* into a batch, and *committed* once every layer has written it.
///
/// Having no room is a result; misuse throws `usage_error`. Either way nothing has changed. One
/// thread at a time may call a manager.
template <eviction_policy Eviction = lru, block_allocator Allocator = free_list, block_table Table = flat_table>
class manager : private detail::manager_state<Eviction, Allocator, Table> {
  using state = detail::manager_state<Eviction, Allocator, Table>;
  using state::budgets, state::requests, state::retentions, state::sequences, state::tables;
  using state::committed_length, state::has_room, state::look_ahead, state::look_up, state::prefixes, state::read_clock;

 public:
  using table_type = detail::group_table_of<Table>;

  explicit manager(const manager_config& config, Eviction eviction = {}) : state(config, std::move(eviction)) {
    plan_.mass_groups = budgets.mass_groups();
  }

  /// How many tokens of the prompt are cached. Never all: the last is needed for its logits.
  [[nodiscard]] std::size_t probe(std::span<const token_id> prompt, const request_options& options = {}) const {
    return static_cast<std::size_t>(look_up(prompt, options).tokens);
  }

  /// Why no more of the prompt is cached. Ask before `admit`. It tells only of requests with the same salt and
  /// adapter.
  [[nodiscard]] cache_miss explain(std::span<const token_id> prompt, const request_options& options = {}) const {
    const std::int64_t now = state::now();
    const detail::prefix_hit hit = state::longest_hit(prompt, options, now);
    if (prompt.size() < config().prompts.min_tokens) return {miss_reason::too_short, 0};
    return prefixes().explain(detail::prompt_of(prompt, options), hit.tokens, now);
  }

  /// Starts a sequence on the longest cached prefix of `prompt`, and reserves the rest or a chunk of
  /// it. Empty if there is no room.
  [[nodiscard]] std::optional<admission> admit(std::span<const token_id> prompt, const request_options& options = {}) {
    detail::require(options.chunk > 0, "chunk (0) must be at least 1");
    const auto chunk_end = [&](detail::prefix_hit hit) {
      return detail::extended(hit.tokens,
                              detail::lesser(options.chunk, prompt.size() - static_cast<std::size_t>(hit.tokens)));
    };

    // Look up the prompt, and work out the cost. A hit can cost more than a cold start: a partly hit block needs a
    // copy, and a first chunk may be shorter than the hit. So if it doesn't fit, try its whole blocks, and then no hit.
    detail::prefix_hit hit = look_up(prompt, options);
    bool fits = has_room(detail::cost_to_admit(tables, hit, chunk_end(hit)));
    while (!fits && hit.tokens > 0) {
      const std::int32_t whole = tables.block_start(hit.tokens);
      hit = look_up(prompt.first(whole != hit.tokens ? static_cast<std::size_t>(whole) + 1 : 0), options);
      fits = detail::cost_to_admit(tables, hit, chunk_end(hit)).fits(tables);
    }
    if (!fits || sequences.full()) return std::nullopt;

    // Apply it.
    const std::int32_t end = options.is_deferred ? hit.tokens : chunk_end(hit);
    const sequence_id id = start(prompt.size(), hit, end, options);
    if (!options.is_resumed) {
      ++totals_.requests;
      totals_.prompt_tokens += prompt.size();
      totals_.cached_tokens += static_cast<std::size_t>(hit.tokens);
    }
    return admission{id, static_cast<std::size_t>(hit.tokens), static_cast<std::size_t>(end - hit.tokens)};
  }

  /// Moves a sequence that is still reading its `prompt` past the tokens that have been cached since its admission,
  /// and returns its new length. All its tokens must be committed. A sequence that no longer publishes is not moved.
  std::size_t catch_up(sequence_id id, std::span<const token_id> prompt) {
    const std::int32_t length = committed_length(id, "cannot catch up sequence ");
    detail::request_record& request = requests[id.index];
    detail::require(prompt.size() == request.prompt_tokens, "the prompt has ", prompt.size(), " tokens, but sequence ",
                    id.index, " was admitted with ", request.prompt_tokens);
    const auto done = static_cast<std::size_t>(length);
    if (done >= prompt.size() || !requests.cursors.is_open(id.index)) return done;
    detail::require(requests.cursors.ends_like(prefixes().tree(), id.index, prompt.first(done)),
                    "the prompt does not begin with the ", length, " tokens of sequence ", id.index);

    const detail::prefix_hit hit = look_ahead(id.index, prompt, length);
    if (hit.tokens <= length) return done;
    const detail::block_cost cost = detail::cost_to_catch_up(tables, id.index, hit);
    if (!cost.fits(tables)) return done;

    budgets.make_room(id.index, cost.longest_row);
    read_clock();
    request.hints = prefixes().inherit(request.hints, hit);
    tables.clear_for(id.index, length, hit);
    budgets.sync(tables, id.index);
    attach(id.index, hit);
    budgets.sync(tables, id.index);
    requests.written_tokens += request.extend_cached(detail::lesser(done, request.cache_up_to));
    const std::size_t skipped = request.extend_cached(static_cast<std::size_t>(hit.tokens));
    request.cached_tokens += skipped;
    totals_.cached_tokens += skipped;
    sequences.update(id, {hit.tokens, hit.tokens, hit.tokens});
    return static_cast<std::size_t>(hit.tokens);
  }

  /// Adds `tokens` to the sequence's part of the next batch, even while an earlier batch is still to
  /// be committed. False if there is no room.
  [[nodiscard]] bool reserve(sequence_id id, std::size_t tokens) {
    detail::sequence_progress progress = sequences.at(id);
    const position_range added{progress.reserved, detail::extended(progress.reserved, tokens)};
    const detail::block_cost cost = detail::cost_to_grow(tables, id.index, added);
    if (!has_room(cost)) return false;
    budgets.make_room(id.index, cost.longest_row);
    if (cost.blocks > 0) {
      read_clock();
      tables.grow(id.index, added);
      budgets.sync(tables, id.index);
    }
    progress.reserved = added.end;
    sequences.update(id, progress);
    return true;
  }

  /// The same for several different sequences, in this order: for all of them, or for none.
  [[nodiscard]] bool reserve(std::span<const reservation> wanted) {
    sequences.check(wanted);
    const auto added = [&](const reservation& each) {
      const std::int32_t reserved = sequences.at(each.id).reserved;
      return position_range{reserved, reserved + static_cast<std::int32_t>(each.tokens)};
    };
    if (!has_room(detail::cost_to_grow_all(tables, wanted, added))) return false;
    for (const reservation& each : wanted)
      budgets.make_room(each.id.index, detail::cost_to_grow(tables, each.id.index, added(each)).longest_row);
    return std::all_of(wanted.begin(), wanted.end(),
                       [&](const reservation& each) { return reserve(each.id, each.tokens); });
  }

  /// Makes a batch of all tokens reserved since the last one, and frees the blocks that have expired. The plan is
  /// valid until the next call.
  const step_plan& prepare() {
    state::free_expired();
    detail::list_tokens(plan_, sequences, tables.retention);
    budgets.ask_for_mass(tables, plan_);
    detail::list_slots(plan_, tables.store.view(0), groups().size(), tables.block_size);
    tables.store.take_edits(plan_.table_edits);
    tables.pool.take_copies(plan_.copies);
    sequences.mark_all_prepared();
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
      if (sequences.is_live(plan.sequences[index])) budgets.observe(tables, row, starts, block_mass);
      starts = starts.subspan(static_cast<std::size_t>(std::int64_t{row.mass.entries} * plan.mass_groups));
    }
  }

  /// The most `block_mass` values that a batch of up to `tokens` needs.
  [[nodiscard]] std::int64_t max_masses(std::int64_t tokens = INT32_MAX) const noexcept {
    return budgets.max_masses(tokens);
  }
  /// The older name of `max_masses`.
  [[nodiscard]] std::int64_t most_masses(std::int64_t tokens = INT32_MAX) const noexcept { return max_masses(tokens); }

  /// Declares that the sequence's next prepared tokens have these ids and are written in every layer.
  /// Full blocks become reusable by other requests, and blocks behind a window or over a budget are freed. While
  /// over a thousand blocks are still to be committed, that freeing may lag by an eighth of them.
  void commit(sequence_id id, std::span<const token_id> tokens) {
    detail::sequence_progress progress = sequences.at(id);
    const std::int32_t before = progress.committed;
    detail::require(std::ssize(tokens) <= progress.prepared - before, "cannot commit ", tokens.size(),
                    " tokens: sequence ", id.index, " has ", progress.prepared - before,
                    " prepared and not yet committed");
    read_clock();
    requests.commit(tables, id.index, before, tokens);
    progress.committed += static_cast<std::int32_t>(tokens.size());
    if (const std::int32_t step = trim_interval(progress); step == 0 || before / step != progress.committed / step)
      trim(id.index, progress.committed);
    sequences.update(id, progress);
  }

  /// A new sequence with the same tokens, all of which must be committed. The two share every block
  /// until one writes to it. Empty if there is no room for another sequence.
  [[nodiscard]] std::optional<sequence_id> fork(sequence_id parent) {
    const std::int32_t length = committed_length(parent, "cannot fork sequence ");
    const detail::block_cost cost = detail::cost_to_fork(tables, parent.index);
    if (sequences.full() || !has_room(cost)) return std::nullopt;
    budgets.make_room(sequences.next_index(), cost.longest_row);
    const sequence_id child = sequences.open(length);
    tables.fork(parent.index, child.index);
    budgets.fork(parent.index, child.index);
    (requests[child.index] = requests[parent.index]).is_fork = true;
    requests.cursors.fork(prefixes().tree(), parent.index, child.index);
    return child;
  }

  /// Keeps the first `length` tokens and drops the rest, whether committed or only reserved. Returns the
  /// new length: with staged keys, going back further than `limits.rewind` may round down to a block.
  std::size_t truncate(sequence_id id, std::size_t length) {
    const detail::sequence_progress progress = sequences.at(id);
    detail::require(std::cmp_less_equal(length, progress.reserved), "cannot truncate sequence ", id.index, " to ",
                    length, " tokens: it has ", progress.reserved);
    auto end = static_cast<std::int32_t>(length);
    if (!tables.has_uncached_blocks(id.index, end)) end = tables.block_start(end);
    detail::require(can_resume(id.index, end, end), "cannot truncate sequence ", id.index, " from ", progress.committed,
                    " to ", length,
                    " tokens: its window or budget has dropped tokens that it would need (limits.rewind is ",
                    tables.rewind, ")");
    read_clock();
    tables.truncate(id.index, end);
    budgets.sync(tables, id.index);
    requests.truncate(prefixes().tree(), id.index, progress.committed, end);
    if (trim_interval(progress) != 0) trim(id.index, detail::lesser(progress.committed, end));
    sequences.update(id, {detail::lesser(progress.committed, end), detail::lesser(progress.prepared, end), end});
    return static_cast<std::size_t>(end);
  }

  /// Ends the sequence. Its committed tokens stay cached until their blocks are needed.
  prompt_usage release(sequence_id id) {
    const std::int32_t committed = sequences.at(id).committed;
    read_clock();
    const detail::request_record request = requests.finish(tables, id.index, committed);
    const std::size_t prompt_tokens = detail::lesser(request.prompt_tokens, static_cast<std::size_t>(committed));
    tables.clear(id.index, committed - static_cast<std::int32_t>(prompt_tokens));
    budgets.sync(tables, id.index);
    sequences.close(id);
    return request.usage();
  }

  /// Forgets every cached token, for when the weights have changed. Live sequences go on, but cache nothing more.
  void invalidate() noexcept {
    for (int sequence = 0; sequence < config().limits.sequences; ++sequence)
      requests.cursors.close(prefixes().tree(), sequence);
    tables.pool.unpublish_all();
    ++state::invalidations;
  }

  /// The sequence's usage so far. A last block that is not full is cached only by `release`. A fork has none.
  [[nodiscard]] prompt_usage usage(sequence_id id) const {
    sequences.require_live(id);
    return requests[id.index].usage();
  }

  /// Replaces `events` with those since the last call. If more came than `prompts.events`, it returns false, and
  /// `events` instead has one for each block that is cached now, in no order: a router should start again from those.
  [[nodiscard]] bool take_events(std::vector<cache_event>& events) { return prefixes().take_events(events); }

  /// The sequence's committed tokens, dropped ones included.
  [[nodiscard]] std::size_t length(sequence_id id) const {
    return static_cast<std::size_t>(sequences.at(id).committed);
  }

  /// How far back `truncate` can go: to this length or any above, it is exact and does not throw.
  [[nodiscard]] std::size_t min_length(sequence_id id) const {
    const std::int32_t reserved = sequences.at(id).reserved;
    std::int32_t low = 0;
    for (std::int32_t high = reserved; low < high;) {
      const std::int32_t middle = low + (high - low) / 2;
      if (can_resume(id.index, middle, reserved)) {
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
    const detail::prefix_hit hit = look_up(prompt, options);
    const std::int32_t end = detail::greater(detail::extended(0, length), hit.tokens);
    const auto prompt_end = static_cast<std::int32_t>(detail::lesser(prompt.size(), static_cast<std::size_t>(end)));
    const auto chunk =
        static_cast<std::int32_t>(detail::lesser(options.chunk, static_cast<std::size_t>(prompt_end - hit.tokens)));
    const detail::sequence_retention retention = retentions.for_budget(options.budget);
    const std::int64_t to_admit = detail::cost_to_admit(tables, hit, hit.tokens + chunk).blocks;
    const std::int64_t to_read = detail::peak_blocks(tables, hit, retention, prompt_end, detail::greater(chunk, 1));
    const std::int64_t to_decode = detail::peak_blocks(tables, hit, retention, end, 1);
    return static_cast<std::size_t>(detail::greater(to_admit, detail::greater(to_read, to_decode)));
  }

  /// The most blocks that a live sequence takes besides those that it has, on its way to `length`, if it commits before
  /// it reserves each `chunk`.
  [[nodiscard]] std::size_t blocks_needed(sequence_id id, std::size_t length, std::size_t chunk = SIZE_MAX) const {
    detail::require(chunk > 0, "chunk (0) must be at least 1");
    const position_range added{sequences.at(id).reserved, detail::extended(0, length)};
    if (added.empty()) return 0;
    chunk = detail::lesser(chunk, static_cast<std::size_t>(added.end - added.begin));
    return static_cast<std::size_t>(detail::peak_blocks(tables, id.index, added, static_cast<std::int64_t>(chunk)));
  }

  /// The blocks that `release` would make free or idle: those that nothing else uses. Until `prepare` has made the
  /// copies that are due, it may be a few more.
  [[nodiscard]] std::size_t blocks_freed_by(sequence_id id) const {
    sequences.require_live(id);
    std::int64_t blocks = 0;
    for (const detail::layer_kind& kind : tables.kinds)
      blocks += detail::unshared_entries(tables, id.index, kind) * kind.groups;
    return static_cast<std::size_t>(blocks);
  }

  /// Whether one sequence, alone in the pool, can reach `tokens` if it commits after every `chunk`.
  /// `budget` is that of its request.
  [[nodiscard]] bool fits(std::size_t tokens, std::size_t chunk = SIZE_MAX, std::int32_t budget = 0) const {
    detail::require(chunk > 0, "chunk (0) must be at least 1");
    const detail::sequence_retention retention = retentions.for_budget(budget);
    if (tokens > detail::longest_sequence) return false;
    const detail::block_cost peak = detail::peak_cost(tables, retention, static_cast<std::int64_t>(tokens),
                                                      static_cast<std::int64_t>(detail::lesser(chunk, tokens)));
    return std::cmp_less_equal(peak.blocks, config().blocks) && state::is_within_token_limit(peak);
  }

  [[nodiscard]] cache_statistics statistics() const noexcept {
    cache_statistics all = totals_;
    all.blocks = config().blocks;
    all.free_blocks = static_cast<std::size_t>(tables.pool.free_blocks());
    all.idle_blocks = static_cast<std::size_t>(prefixes().idle_blocks());
    all.used_blocks = all.blocks - all.free_blocks - all.idle_blocks;
    all.sequences = static_cast<std::size_t>(sequences.live());
    all.written_tokens = requests.written_tokens;
    all.reclaimed_blocks = tables.pool.reclaimed_blocks();
    all.expired_blocks = tables.pool.expired_blocks();
    all.lost_events = prefixes().lost_events();
    return all;
  }

  [[nodiscard]] const manager_config& config() const noexcept { return state::config; }
  [[nodiscard]] const layer_groups& groups() const noexcept { return state::groups; }

  /// A group's block table as it is now. A sequence's row is its `index`.
  [[nodiscard]] table_type table(int group = 0) const {
    detail::require_between("group", group, 0, groups().size() - 1);
    return tables.store.view(group);
  }

  /// For a back end that keeps its own copy of the tables: the words it needs, zero at first, and
  /// group 0's table in such a copy, to which it applies each plan's `table_edits`.
  [[nodiscard]] std::int64_t table_words() const noexcept { return tables.store.words(); }
  [[nodiscard]] table_type table_in(const std::int32_t* words) const noexcept { return tables.store.view(0, words); }

  /// The interface that the tiers use. It refers to this manager, which must not be moved while it is in use.
  [[nodiscard]] std::unique_ptr<detail::block_transfers> transfers() {
    return std::make_unique<detail::manager_transfers<state>>(static_cast<state&>(*this));
  }

 private:
  /// Opens a sequence on a hit for which there is room, and reserves its tokens up to `end`.
  sequence_id start(std::size_t prompt_tokens, detail::prefix_hit hit, std::int32_t end,
                    const request_options& options) {
    // All that can throw comes first.
    const auto cached_tokens = static_cast<std::size_t>(hit.tokens);
    const bool is_cached = !options.do_not_cache && prompt_tokens >= config().prompts.min_tokens;
    detail::request_record request{.prompt_tokens = prompt_tokens,
                                   .cached_tokens = cached_tokens,
                                   .cached_end = cached_tokens,
                                   .cache_up_to = is_cached ? options.cache_up_to : 0,
                                   .do_not_cache = options.do_not_cache,
                                   .is_resumed = options.is_resumed,
                                   .hints = prefixes().inherit({options.time_to_live.count(), options.priority}, hit),
                                   .media = detail::own(options.media)};
    budgets.make_room(sequences.next_index(), tables.blocks_for(end));
    prefixes().queue().allow(request.hints);
    read_clock();
    if (request.media) prefixes().tree().allow_media();
    detail::node_id root = detail::no_node;
    if (hit.tokens == 0 && !options.do_not_cache) {
      tables.pool.make_room_for_node();
      root = prefixes().tree().root({options.salt, options.adapter});
    }

    const sequence_id id = sequences.open(hit.tokens);
    requests[id.index] = std::move(request);
    requests.cursors.move_to(prefixes().tree(), id.index, root);
    tables.retention[id.index] = retentions.for_budget(options.budget);
    if (hit.tokens > 0) attach(id.index, hit);
    tables.grow(id.index, {hit.tokens, end});
    budgets.sync(tables, id.index);
    sequences.update(id, {.committed = hit.tokens, .prepared = hit.tokens, .reserved = end});
    return id;
  }

  void attach(int sequence, detail::prefix_hit hit) noexcept {
    tables.attach(sequence, hit, requests[sequence].hints, requests[sequence].is_resumed);
    requests.cursors.move_into(prefixes().tree(), sequence, hit.last, (hit.tokens - 1) % tables.block_size + 1);
  }

  [[nodiscard]] bool can_resume(int sequence, std::int32_t first, std::int32_t last) const noexcept {
    const auto holds = [&](const detail::layer_kind& kind, position_range range) {
      return tables.holds(sequence, kind, range);
    };
    return tables.retention[sequence].can_resume(tables, first, last, holds);
  }

  /// Frees the blocks that the keep rules no longer need, and those that are over a budget.
  void trim(int sequence, std::int32_t length) noexcept {
    tables.release_passed(sequence, length);
    budgets.sync(tables, sequence);
    if (const std::int64_t dropped = budgets.trim(tables, sequence, length); dropped > 0) {
      requests.stop(prefixes(), sequence);
      totals_.dropped_blocks += static_cast<std::uint64_t>(dropped);
    }
  }

  /// The tokens between two trims, or 0 for one at every commit. A trim moves the whole table row, so one for each
  /// small commit of a huge chunk would take quadratic time.
  [[nodiscard]] std::int32_t trim_interval(const detail::sequence_progress& progress) const noexcept {
    const auto uncommitted = static_cast<std::uint32_t>(progress.reserved - progress.committed);
    return std::cmp_less_equal(uncommitted, 1024 * tables.block_size)
               ? 0
               : static_cast<std::int32_t>(std::bit_floor(uncommitted) / 8);
  }

  step_plan plan_;
  cache_statistics totals_;
};

}  // namespace kvcache
