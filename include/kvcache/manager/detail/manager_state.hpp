#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "kvcache/manager/detail/block_costs.hpp"
#include "kvcache/manager/detail/budget_keeper.hpp"
#include "kvcache/manager/detail/encoder_links.hpp"
#include "kvcache/manager/detail/publisher.hpp"
#include "kvcache/manager/detail/sequence_drafts.hpp"
#include "kvcache/manager/detail/sequence_slots.hpp"

namespace kvcache::detail {

/// All that a manager knows, and the questions that it asks of that. An engine changes it through `manager`, and the
/// tiers through `block_transfers`.
template <eviction_policy Eviction, block_allocator Allocator, block_table Table>
struct manager_state {
  manager_state(const manager_config& given, Eviction eviction)
      : config(validated(given)),
        groups(config.model, config.staging_parts, layers_apart(eviction), config.interleaves_layers),
        retentions(eviction, config),
        budgets(eviction, config, kinds_of(groups), retentions.widest()),
        tables(config, bookkeeping::of(config, groups), std::move(eviction)),
        sequences(config.limits.sequences),
        requests(config, retentions.widest()),
        states(config),
        drafts(config.limits.sequences),
        encoders(config.limits.sequences) {
    const bool has_states =
        has_layer([](const layer_place& each) { return each.recurrent.rows + each.convolution.rows > 0; });
    require(has_states == states.is_on(), "state_parts (", config.state_parts,
            ") must be above 0 if a layer has a state, and otherwise 0");
    require(!config.reading.is_on() || retentions.widest().mask.window == 0,
            "selective reading keeps every token, so it takes no eviction policy that drops some");
  }

  manager_config config;
  layer_groups groups;
  retention_limits retentions;
  budget_keeper<Eviction> budgets;
  block_tables<Eviction, Allocator, Table> tables;
  sequence_slots sequences;
  publisher requests;
  sequence_states states;
  sequence_drafts drafts;
  encoder_links encoders;
  std::uint64_t invalidations = 0;
  std::uint64_t shortages = 0;  ///< How often a call has found no room. It tells the tiers to unpin blocks.
  bool has_media = false;       ///< Some request has had any.

  [[nodiscard]] prefix_cache<Eviction>& prefixes() noexcept { return tables.pool.prefixes(); }
  [[nodiscard]] const prefix_cache<Eviction>& prefixes() const noexcept { return tables.pool.prefixes(); }

  [[nodiscard]] bool has_layer(const auto& matches) const {
    return std::any_of(groups.places().begin(), groups.places().end(), matches);
  }

  /// In nanoseconds. The clock is not read until some request has asked for a time to live.
  [[nodiscard]] std::int64_t now() const {
    if (!prefixes().queue().needs_time()) return 0;
    const auto& clock = config.prompts.clock;
    return std::chrono::nanoseconds(clock ? clock() : std::chrono::steady_clock::now().time_since_epoch()).count();
  }
  void read_clock() { prefixes().queue().set_time(now()); }

  void free_expired() {
    read_clock();
    while (tables.pool.expire_one()) {
    }
  }

  [[nodiscard]] bool is_within_token_limit(const block_cost& cost) const noexcept {
    return config.limits.tokens == 0 || cost.longest_row <= tables.blocks_for(config.limits.tokens);
  }

  /// Throws if the cost is over `limits.tokens`, since no amount of waiting would make room for it.
  [[nodiscard]] bool has_room(const block_cost& cost) {
    require(is_within_token_limit(cost), "the sequence would hold ", cost.longest_row, " blocks of ", config.block_size,
            " tokens, which is more than limits.tokens (", config.limits.tokens, ")");
    const bool fits = cost.fits(tables);
    shortages += fits ? 0 : 1;
    return fits;
  }

  /// The sequence's length. Throws, starting with `refusal`, unless all its tokens are committed.
  [[nodiscard]] std::int32_t committed_length(sequence_id id, const char* refusal) const {
    const sequence_progress& progress = sequences.at(id);
    require(progress.reserved == progress.committed, refusal, id.index, ": commit or truncate its ",
            progress.reserved - progress.committed, " uncommitted tokens first");
    return progress.committed;
  }

  /// What a request with a prompt of so many tokens keeps and reads. An encoder's keys are all kept, and not computed
  /// from each other.
  [[nodiscard]] sequence_retention retention_for(std::size_t prompt_tokens, const request_options& options) const {
    sequence_retention kept = retentions.for_budget(options.budget);
    if (options.is_encoder) return {};
    if (config.reading.is_on()) {
      const std::size_t in_full = lesser(lesser(prompt_tokens, options.full_read_tokens), longest_sequence);
      kept.selective_from = greater(config.reading.min_tokens, static_cast<std::int32_t>(in_full));
    }
    return kept;
  }

  [[nodiscard]] static std::size_t cache_limit(const prompt_cache_config& prompts, std::size_t prompt_tokens,
                                               const request_options& options) noexcept {
    return options.do_not_cache || prompt_tokens < prompts.min_tokens ? 0 : options.cache_up_to;
  }

  [[nodiscard]] checkpoint_rule checkpoints_for(std::size_t prompt_tokens, std::int32_t branch, std::size_t cache_up_to,
                                                const sequence_retention& kept,
                                                std::span<const media_range> media) const noexcept {
    if (!states.is_on()) return {};
    const auto boundary = [&](std::size_t length) {
      return checkpoint_rule::boundary(static_cast<std::int32_t>(length), config.block_size, media);
    };
    const std::size_t limit = lesser(cache_up_to, static_cast<std::size_t>(kept.longest_hit(config.block_size)));
    return {.prompt_end = boundary(lesser(greater(prompt_tokens, 1) - 1, limit)),
            .branch = boundary(static_cast<std::size_t>(branch)),
            .spacing = round_up(static_cast<std::int32_t>(config.prompts.checkpoint_spacing), config.block_size),
            .limit = static_cast<std::int32_t>(limit)};
  }
  [[nodiscard]] checkpoint_rule checkpoints_for(std::size_t prompt_tokens, prefix_hit hit,
                                                const request_options& options) const {
    if (!states.is_on()) return {};
    return checkpoints_for(prompt_tokens, hit.branch, cache_limit(config.prompts, prompt_tokens, options),
                           retention_for(prompt_tokens, options), options.media);
  }

  /// Where a step from `length` ends, if it is to have `most` tokens, and not pass a `checkpoint` other than 0. It
  /// stops before a span that does not fit, unless it begins with that span.
  [[nodiscard]] static std::int32_t step_end(std::int32_t length, std::size_t most, std::int32_t checkpoint,
                                             std::span<const media_range> media) {
    if (checkpoint != 0) most = lesser(most, static_cast<std::size_t>(checkpoint - length));
    const std::int32_t end = extended(length, most);
    const media_range* span = span_around(media, end);
    if (span == nullptr) return end;
    return span->begin > length ? span->begin : span->end;
  }

  /// Throws if `length` is inside one of the sequence's bidirectional spans.
  void require_outside_spans(int sequence, std::int32_t length) const {
    if (const media_range* span = span_around(requests[sequence].ranges(), length)) {
      fail("sequence ", sequence, " cannot end at ", length, " tokens: those from ", span->begin, " up to ", span->end,
           " see each other, and must be in one step");
    }
  }

  /// Throws unless the layers can hold an encoder's keys, and the prompt is named by a digest.
  void require_encoder(std::span<const token_id> prompt, const request_options& options) const {
    require(!states.is_on() && !has_layer([&](const layer_place& each) {
      return tables.kinds[static_cast<std::size_t>(each.kind)].keeps.tokens() != 0;
    }),
            "an encoder's keys need layers that keep every token and have no state");
    require(options.media.size() == 1 && options.media[0].begin == 0 && options.media[0].end == std::ssize(prompt),
            "an encoder's prompt needs one media range, from 0 up to its length (", prompt.size(), ")");
  }

  /// A live sequence that has all of this encoder's keys. Unlike the prefix cache, it has the last block in any format.
  [[nodiscard]] std::optional<sequence_id> live_encoder(std::span<const token_id> prompt,
                                                        const request_options& options) const {
    if (!options.is_encoder) return std::nullopt;
    require_encoder(prompt, options);
    const node_id root = prefixes().tree().find_root(prompt_of(prompt, options).scope);
    return sequences.find([&](sequence_id id) {
      const sequence_progress& progress = sequences.at(id);
      return requests[id.index].is_encoder && requests[id.index].ranges()[0] == options.media[0] &&
             progress.committed == std::ssize(prompt) && progress.reserved == progress.committed &&
             requests[id.index].cache_up_to >= prompt.size() && requests[id.index].truncated_from == 0 &&
             requests.cursors.is_open(id.index) && prefixes().tree().root_of(requests.cursors.node(id.index)) == root;
    });
  }

  /// The hit that a new request may use.
  [[nodiscard]] prefix_hit look_up(std::span<const token_id> prompt, const request_options& options) const {
    return unless_too_short(longest_hit(prompt, options, now()), prompt.size());
  }

  [[nodiscard]] prefix_hit longest_hit(std::span<const token_id> prompt, const request_options& options,
                                       std::int64_t time) const {
    // An encoder has no logits to compute, but with staged keys it must stage its last block again.
    const bool may_hit_all = options.is_encoder && prefixes().hits_inside_blocks();
    const sequence_retention kept = retention_for(prompt.size(), options);
    const prompt_ref asked = prompt_of(may_hit_all ? prompt : reusable(prompt, kept), options);
    return prefixes().longest_hit(asked, {.last = prefixes().tree().find_root(asked.scope)}, time);
  }

  /// The longest hit that continues a live sequence, which has `length` tokens of the prompt. It ends inside a block
  /// only if there is room to copy that block and read the rest: unlike `admit`, a later `reserve` cannot fall back to
  /// a shorter hit.
  [[nodiscard]] prefix_hit look_ahead(int sequence, std::span<const token_id> prompt, std::int32_t length) const {
    prompt_ref asked{{}, reusable(prompt, tables.retention[sequence]), requests[sequence].ranges()};
    const prefix_hit from{tables.block_start(length), requests.cursors.node(sequence)};
    prefix_hit hit = prefixes().longest_hit(asked, from, now());
    if (hit.tokens > length && hit.tokens != tables.block_start(hit.tokens) &&
        cost_to_admit(tables, hit, extended(0, prompt.size())).blocks > tables.pool.available_blocks()) {
      asked.tokens = asked.tokens.first(static_cast<std::size_t>(tables.block_start(hit.tokens)));
      hit = prefixes().longest_hit(asked, from, now());
    }
    return unless_too_short(hit, prompt.size());
  }

 private:
  /// The part of a prompt that a hit may cover. The last token is left out, since its logits must be computed.
  [[nodiscard]] std::span<const token_id> reusable(std::span<const token_id> prompt,
                                                   const sequence_retention& kept) const noexcept {
    return prompt.first(
        lesser(greater(prompt.size(), 1) - 1, static_cast<std::size_t>(kept.longest_hit(config.block_size))));
  }

  /// No hit, if it is under `min_tokens`. A hit of all but the prompt's last token counts as the whole prompt.
  [[nodiscard]] prefix_hit unless_too_short(prefix_hit hit, std::size_t prompt_tokens) const noexcept {
    const auto tokens = static_cast<std::size_t>(hit.tokens);
    return tokens + (tokens + 1 == prompt_tokens ? 1 : 0) >= config.prompts.min_tokens ? hit : prefix_hit{};
  }
};

}  // namespace kvcache::detail
