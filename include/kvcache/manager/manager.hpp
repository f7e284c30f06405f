#pragma once

#include <algorithm>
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
#include "kvcache/manager/detail/block_mover.hpp"
#include "kvcache/manager/detail/manager_transfers.hpp"
#include "kvcache/manager/detail/sequence_editor.hpp"
#include "kvcache/table/flat_table.hpp"

namespace kvcache {

/// Decides which block holds which tokens, and never sees their bytes. A token is *reserved*, then
/// *prepared* into a batch, and *committed* once every layer has written it.
///
/// Having no room is a result; misuse throws `usage_error`. Either way nothing has changed. One
/// thread at a time may call a manager.
template <eviction_policy Eviction = lru, block_allocator Allocator = free_list, block_table Table = flat_table>
class manager : private detail::sequence_editor<Eviction, Allocator, Table> {
  using state = detail::sequence_editor<Eviction, Allocator, Table>;
  using state::addition, state::attach, state::can_resume, state::grow, state::start, state::trim, state::trim_interval,
      state::try_to_grow;
  using state::budgets, state::drafts, state::encoders, state::requests, state::retentions, state::sequences;
  using state::committed_length, state::has_room, state::look_ahead, state::look_up, state::prefixes, state::read_clock;
  using state::states, state::tables;

 public:
  using table_type = detail::group_table_of<Table>;

  explicit manager(const manager_config& config, Eviction eviction = {})
      : state(config, std::move(eviction)), mover_(config, groups().size()) {
    plan_.mass_groups = budgets.mass_groups();
    plan_.state_parts = states.parts();
    const auto has_index = [](const layer_place& each) { return each.index_keys.width > 0; };
    plan_.counts_reads =
        config.slow_blocks > 0 && plan_.mass_groups == 0 && (config.reading.is_on() || state::has_layer(has_index));
  }

  /// How many tokens of the prompt are cached. Never all, but for an encoder: the last is needed for its logits.
  [[nodiscard]] std::size_t probe(std::span<const token_id> prompt, const request_options& options = {}) const {
    return state::live_encoder(prompt, options) ? prompt.size()
                                                : static_cast<std::size_t>(look_up(prompt, options).tokens);
  }

  /// Why no more of the prompt is cached. Ask before `admit`. It tells only of requests with the same salt and
  /// adapter.
  [[nodiscard]] cache_miss explain(std::span<const token_id> prompt, const request_options& options = {}) const {
    if (state::live_encoder(prompt, options)) return {miss_reason::none, prompt.size()};
    const std::int64_t now = state::now();
    const detail::prefix_hit hit = state::longest_hit(prompt, options, now);
    if (prompt.size() < config().prompts.min_tokens) return {miss_reason::too_short, 0};
    return prefixes().explain(detail::prompt_of(prompt, options), hit.tokens, now);
  }

  /// Starts a sequence on the longest cached prefix of `prompt`, and reserves the rest or a chunk of
  /// it, which ends where `next_chunk` would. Empty if there is no room.
  [[nodiscard]] std::optional<admission> admit(std::span<const token_id> prompt, const request_options& options = {}) {
    detail::require(options.chunk > 0, "chunk (0) must be at least 1");
    for (const media_range& range : options.media) {
      detail::require(!range.is_bidirectional || range.end <= std::ssize(prompt), "the bidirectional range from ",
                      range.begin, " up to ", range.end, " must end within the prompt's ", prompt.size(), " tokens");
    }
    if (const auto encoder = state::live_encoder(prompt, options)) return admit_beside(*encoder, options);
    const auto chunk_end = [&](detail::prefix_hit hit) {
      const std::size_t rest = prompt.size() - static_cast<std::size_t>(hit.tokens);
      const std::int32_t checkpoint =
          state::checkpoints_for(prompt.size(), hit, options).next(hit.tokens, options.media);
      return state::step_end(hit.tokens, detail::lesser(options.chunk, rest), checkpoint, options.media);
    };

    // Look up the prompt, and work out the cost. A hit can cost more than a cold start: a partly hit block needs a
    // copy, and a first chunk may be shorter than the hit. So if it doesn't fit, try its whole blocks, and then no hit.
    detail::prefix_hit hit = look_up(prompt, options);
    bool fits = has_room(detail::cost_to_admit(tables, hit, chunk_end(hit)));
    while (!fits && hit.tokens > 0) {
      const std::int32_t whole = tables.block_start(hit.tokens);
      const std::size_t uncached = options.is_encoder ? 0 : 1;
      hit = look_up(prompt.first(whole != hit.tokens ? static_cast<std::size_t>(whole) + uncached : 0), options);
      fits = detail::cost_to_admit(tables, hit, chunk_end(hit)).fits(tables);
    }
    if (!fits || sequences.full()) return std::nullopt;

    // Apply it.
    const std::int32_t end = options.is_deferred ? hit.tokens : chunk_end(hit);
    const sequence_id id = start(prompt.size(), hit, end, options);
    count(requests[id.index]);
    return admission{id, static_cast<std::size_t>(hit.tokens), static_cast<std::size_t>(end - hit.tokens)};
  }

  /// How many tokens the sequence should reserve next, if its step has room for `most`. They end by the prompt's end
  /// and by the next checkpoint, and never inside a bidirectional span. So if a longer span comes first, they are all
  /// of it.
  [[nodiscard]] std::size_t next_chunk(sequence_id id, std::size_t most) const {
    const std::int32_t length = sequences.at(id).reserved;
    const detail::request_record& request = requests[id.index];
    if (const auto done = static_cast<std::size_t>(length); done < request.prompt_tokens)
      most = detail::lesser(most, request.prompt_tokens - done);
    const std::int32_t checkpoint = requests.next_checkpoint(id.index, length);
    return static_cast<std::size_t>(state::step_end(length, most, checkpoint, request.ranges()) - length);
  }

  /// Declares that the sequence's prompt goes on up to `length`, for one that arrives in pieces or gets a further turn.
  /// Those tokens are read in full, and get the checkpoint of a prompt's end.
  void extend_prompt(sequence_id id, std::size_t length) {
    const std::int32_t prepared = sequences.at(id).prepared;
    const std::int32_t end = detail::extended(0, length);
    detail::request_record& request = requests[id.index];
    detail::require(length >= request.prompt_tokens, "cannot extend the prompt of sequence ", id.index, " to ", length,
                    " tokens: it has ", request.prompt_tokens);
    if (!request.is_fork && !request.is_resumed) totals_.prompt_tokens += length - request.prompt_tokens;
    request.prompt_tokens = length;
    std::int32_t& selective_from = tables.retention[id.index].selective_from;
    const auto exact = static_cast<std::size_t>(detail::before_span(request.ranges(), selective_from));
    if (prepared > selective_from) request.cache_up_to = detail::lesser(request.cache_up_to, exact);
    selective_from = detail::greater(selective_from, end);
    request.checkpoints = state::checkpoints_for(length, request.checkpoints.branch, request.cache_up_to,
                                                 tables.retention[id.index], request.ranges());
  }

  /// Makes the sequence, and its later forks, read an encoder's keys through the plan's `encoder_rows`. Its own keys
  /// then depend on those, so it caches nothing. The encoder must be prepared, and be released last.
  void attach_encoder(sequence_id id, sequence_id encoder) {
    sequences.require_live(id);
    const std::int32_t length = sequences.at(encoder).prepared;
    detail::require(id != encoder && !encoders.has_encoder(id.index) && !encoders.has_encoder(encoder.index),
                    "sequence ", id.index, " cannot read sequence ", encoder.index,
                    ": they are one, or one of them has an encoder already");
    detail::require(length > 0 && std::cmp_greater_equal(length, requests[encoder.index].prompt_tokens),
                    "the encoder has ", length, " of its ", requests[encoder.index].prompt_tokens,
                    " tokens prepared, and needs all");
    detail::require(requests[id.index].cached_end == 0, "sequence ", id.index, " has ", requests[id.index].cached_end,
                    " cached tokens, which were computed without this encoder");
    requests.cursors.close(prefixes().tree(), id.index);
    encoders.attach(id.index, encoder.index, length);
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
    return try_to_grow(id, addition(id, tokens, false), false);
  }

  /// The same for several different sequences, in this order: for all of them, or for none.
  [[nodiscard]] bool reserve(std::span<const reservation> wanted) {
    sequences.check(wanted);
    for (const reservation& each : wanted) {
      const position_range added = addition(each.id, each.tokens, false);
      budgets.make_room(each.id.index, detail::cost_to_grow(tables, each.id.index, added).longest_row);
      states.make_room(each.id.index);
    }
    const detail::block_cost cost = detail::cost_to_grow_all(tables, states, sequences, wanted);
    if (!state::has_room_to_grow(cost)) return false;
    read_clock();
    std::int64_t spare = state::spare_after(cost);
    for (const reservation& each : wanted) grow(each.id, addition(each.id, each.tokens, false), false, spare);
    return true;
  }

  /// As `reserve`, for a chain of tokens that may be rejected. They come last in their batch. The state before each is
  /// kept until a commit passes it, so `truncate` can take back any of them exactly.
  [[nodiscard]] bool reserve_drafts(sequence_id id, std::size_t tokens) {
    const position_range added = addition(id, tokens, true);
    if (!try_to_grow(id, added, true)) return false;
    if (!added.empty()) drafts.add_chain(id.index, added);
    return true;
  }

  /// The same for a tree of up to `max_tree_drafts`. Each draft's parent is an earlier draft, or −1 for the token
  /// before the tree. A draft sees only its ancestors. After the step, `accept` a path, or `truncate` the whole tree.
  [[nodiscard]] bool reserve_drafts(sequence_id id, std::span<const std::int32_t> parents) {
    drafts.allow_tree(parents);
    detail::require(!state::has_layer([](const layer_place& each) {
      return each.index_keys.width > 0 && each.index_keys.tokens > 1;
    }),
                    "an index entry for several tokens would mix a tree's branches: give the drafts as a chain");
    const position_range added = addition(id, parents.size(), false);
    if (!try_to_grow(id, added, true)) return false;
    drafts.add_tree(id.index, added, parents);
    return true;
  }

  /// Keeps one path of the sequence's tree, which may be empty, as tokens to be committed. Pass the result to
  /// `move_drafts` for every layer, before any other call of the manager. A cache does that itself.
  [[nodiscard]] draft_path accept(sequence_id id, std::span<const std::int32_t> path) {
    const detail::sequence_progress progress = sequences.at(id);
    const draft_path accepted = drafts.path_of(id.index, progress, path);
    const std::int32_t end = accepted.first + accepted.count;
    read_clock();
    states.accept(tables.pool, id.index, accepted);
    drafts.truncate(id.index, end);
    tables.truncate(id.index, end);
    budgets.sync(tables, id.index);
    sequences.update(id, {progress.committed, end, end});
    return accepted;
  }

  /// Makes a batch of all tokens reserved since the last one, and frees the blocks that have expired. The plan is
  /// valid until the next call.
  const step_plan& prepare() {
    state::free_expired();
    detail::list_tokens(plan_, sequences, tables.retention);
    budgets.ask_for_mass(tables, plan_);
    plan_.copies.clear();
    if (config().slow_blocks > 0) mover_.move_blocks(tables, states, plan_);
    if (plan_.counts_reads && mover_.wants_reads()) plan_.masses = static_cast<std::int32_t>(config().blocks);
    const std::size_t moves = plan_.copies.size();
    detail::list_slots(plan_, tables.store.view(0), groups().size(), tables.block_size);
    if (state::has_media) detail::list_mask_positions(plan_, [&](int sequence) { return requests[sequence].ranges(); });
    drafts.list_trees(plan_);
    encoders.list_encoders(plan_);
    if (states.is_on()) list_states();
    tables.store.take_edits(plan_.table_edits);
    tables.pool.take_copies(plan_.copies);
    sequences.mark_all_prepared();
    totals_.moved_blocks += moves;
    totals_.copied_blocks += plan_.copies.size() - moves;
    return plan_;
  }

  /// What the latest `prepare` returned.
  [[nodiscard]] const step_plan& plan() const noexcept { return plan_; }

  /// Tells a budget what `attend` left in the `block_mass` of a plan: the latest, or a copy of an earlier one.
  /// Call it before that plan's commits if you can. For a plan that `counts_reads`, give its `block_reads`. A cache
  /// does this itself.
  void observe(const step_plan& plan, std::span<const float> block_mass) {
    detail::require(std::ssize(block_mass) >= plan.masses, "block_mass has ", block_mass.size(),
                    " values, but the plan asks for ", plan.masses);
    if (plan_.counts_reads && plan.masses > 0) return mover_.observe(tables.pool.frames(), block_mass);
    std::span<const std::int32_t> starts = plan.mass_positions;
    for (std::size_t index = 0; index < plan.rows.size() && plan.masses > 0; ++index) {
      const batch_row& row = plan.rows[index];
      if (sequences.is_live(plan.sequences[index])) budgets.observe(tables, row, starts, block_mass);
      starts = starts.subspan(static_cast<std::size_t>(std::int64_t{row.mass.entries} * plan.mass_groups));
    }
  }

  /// The most `block_mass` values that a batch of up to `tokens` needs.
  [[nodiscard]] std::int64_t max_masses(std::int64_t tokens = INT32_MAX) const noexcept {
    return plan_.counts_reads ? static_cast<std::int64_t>(config().blocks) : budgets.max_masses(tokens);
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
    drafts.require_before_tree(id.index, before + std::ssize(tokens), "commit");
    read_clock();
    requests.commit(tables, states, id.index, before, tokens);
    progress.committed += static_cast<std::int32_t>(tokens.size());
    states.release_before(tables.pool, id.index, progress.committed);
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
    states.make_room(sequences.next_index());
    const sequence_id child = sequences.open(length);
    tables.fork(parent.index, child.index);
    states.fork(tables.pool, parent.index, child.index);
    encoders.fork(parent.index, child.index);
    budgets.fork(parent.index, child.index);
    (requests[child.index] = requests[parent.index]).is_fork = true;
    requests.cursors.fork(prefixes().tree(), parent.index, child.index);
    return child;
  }

  /// Keeps the first `length` tokens and drops the rest, whether committed or only reserved. Returns the
  /// new length: with staged keys, going back further than `limits.rewind` may round down to a block. With states, a
  /// token that has been in a batch can be dropped only if it was a draft.
  std::size_t truncate(sequence_id id, std::size_t length) {
    const detail::sequence_progress progress = sequences.at(id);
    detail::require(std::cmp_less_equal(length, progress.reserved), "cannot truncate sequence ", id.index, " to ",
                    length, " tokens: it has ", progress.reserved);
    encoders.require_unread(id.index, "truncate");
    auto end = static_cast<std::int32_t>(length);
    drafts.require_before_tree(id.index, end, "truncate");
    detail::require(states.can_resume(id.index, progress, end), "cannot truncate sequence ", id.index, " from ",
                    progress.prepared, " to ", length,
                    " tokens: it has no state there, as only reserve_drafts keeps earlier ones");
    if (!tables.has_uncached_blocks(id.index, end)) end = tables.block_start(end);
    detail::require(can_resume(id.index, end, end), "cannot truncate sequence ", id.index, " from ", progress.committed,
                    " to ", length,
                    " tokens: its window or budget has dropped tokens that it would need (limits.rewind is ",
                    tables.rewind, ")");
    state::require_outside_spans(id.index, end);
    read_clock();
    states.truncate(tables.pool, id.index, progress, end);
    drafts.truncate(id.index, end);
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
    encoders.require_unread(id.index, "release");
    read_clock();
    encoders.detach(id.index);
    drafts.truncate(id.index, 0);
    states.clear(tables.pool, id.index);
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

  /// How far back `truncate` can go: to this length or any above, it is exact and does not throw, unless it would end
  /// inside a bidirectional span or a tree of drafts.
  [[nodiscard]] std::size_t min_length(sequence_id id) const {
    const detail::sequence_progress& progress = sequences.at(id);
    const std::int32_t reserved = progress.reserved;
    std::int32_t low = states.is_on() ? progress.prepared : 0;
    while (low > 0 && states.can_resume(id.index, progress, low - 1)) --low;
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
    std::size_t longest_step = options.chunk;
    for (const media_range& range : options.media) {
      if (range.is_bidirectional)
        longest_step = detail::greater(longest_step, static_cast<std::size_t>(range.end - range.begin));
    }
    const auto chunk =
        static_cast<std::int32_t>(detail::lesser(longest_step, static_cast<std::size_t>(prompt_end - hit.tokens)));
    const detail::sequence_retention retention = state::retention_for(prompt.size(), options);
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
    return static_cast<std::size_t>(detail::peak_blocks(tables, id.index, added, static_cast<std::int64_t>(chunk)) +
                                    states.cost_to_grow(tables.pool, id.index, sequences.at(id), 1, false));
  }

  /// The blocks that `release` would make free or idle: those that nothing else uses. Until `prepare` has made the
  /// copies that are due, it may be a few more.
  [[nodiscard]] std::size_t blocks_freed_by(sequence_id id) const {
    sequences.require_live(id);
    std::int64_t blocks = 0;
    for (const detail::layer_kind& kind : tables.kinds)
      blocks += detail::unshared_entries(tables, id.index, kind) * kind.groups;
    for (const detail::held_state& held : states.of(id.index))
      blocks += tables.pool.has_one_user(held.block) ? states.parts() : 0;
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
    all.dropped_blocks = state::dropped_blocks;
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
  /// Admits an encoder's prompt as a fork of a live sequence that has it.
  std::optional<admission> admit_beside(sequence_id encoder, const request_options& options) {
    const detail::cache_hints hints{options.time_to_live.count(), options.priority};
    prefixes().queue().allow(hints);
    const std::optional<sequence_id> id = fork(encoder);
    if (!id) return std::nullopt;
    tables.record_hits(id->index, hints, options.is_resumed);
    requests[encoder.index].hints.raise(hints);  // whichever ends last publishes the last block
    detail::request_record& request = requests[id->index];
    request.hints.raise(hints);
    request.cache_up_to = state::cache_limit(config().prompts, request.prompt_tokens, options);
    request.do_not_cache = options.do_not_cache;
    request.cached_tokens = request.cached_end = request.prompt_tokens;
    request.is_fork = false;
    request.is_resumed = options.is_resumed;
    count(request);
    return admission{*id, request.prompt_tokens, 0};
  }

  void count(const detail::request_record& request) noexcept {
    if (request.is_resumed) return;
    ++totals_.requests;
    totals_.prompt_tokens += request.prompt_tokens;
    totals_.cached_tokens += request.cached_tokens;
  }

  void list_states() {
    states.list_states(tables.pool, plan_);
    plan_.checkpoints.clear();
    for (const batch_row& row : plan_.rows)
      plan_.checkpoints.push_back(requests.next_checkpoint(row.table_row, row.length));
  }

  detail::block_mover mover_;
  step_plan plan_;
  cache_statistics totals_;
};

}  // namespace kvcache
