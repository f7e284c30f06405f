#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/manager/detail/prefix_cache.hpp"
#include "kvcache/manager/detail/prefix_cursors.hpp"
#include "kvcache/manager/detail/retention.hpp"
#include "kvcache/manager/detail/sequence_states.hpp"

namespace kvcache::detail {

/// What prefix caching needs to remember of a live sequence's request.
struct request_record {
  std::size_t prompt_tokens = 0;
  std::size_t cached_tokens = 0;  ///< Those of the prompt that were hits.
  std::size_t cached_end = 0;     ///< How much of the prompt is in the cache: its hits, and what it has published.
  std::size_t cache_up_to = 0;
  std::int32_t truncated_from = 0;  ///< The greatest committed length that `truncate` has gone back from.
  bool do_not_cache = false;
  bool is_resumed = false;
  bool rewrites_answers = false;  ///< Its prompt left out the answer of the conversation's last turn.
  bool is_fork = false;
  bool is_encoder = false;
  cache_hints hints{};
  media_owner media{};
  checkpoint_rule checkpoints{};
  /// No one knows where an answer will end, so each of its blocks gets a checkpoint, which replaces this one.
  node_id answer_checkpoint = no_node;
  node_id hit_checkpoint = no_node;  ///< The checkpoint at the prompt's end supersedes it.

  [[nodiscard]] std::span<const media_range> ranges() const noexcept {
    return media ? media->ranges : std::span<const media_range>();
  }

  /// Whether the state at `length`, which is a block's end, is to be cached.
  [[nodiscard]] bool wants_checkpoint(std::int32_t length) const noexcept {
    return length <= checkpoints.limit &&
           (checkpoints.contains(length) || std::cmp_greater_equal(length, prompt_tokens));
  }

  /// Moves `cached_end` up to `end`, and returns the tokens to add to the totals. A fork or a resumed request adds
  /// none, because its prompt has been counted already.
  std::size_t extend_cached(std::size_t end) noexcept {
    const std::size_t before = std::exchange(cached_end, std::clamp(end, cached_end, prompt_tokens));
    return is_fork || is_resumed ? 0 : cached_end - before;
  }

  [[nodiscard]] prompt_usage usage() const noexcept {
    if (is_fork || is_resumed) return {};
    return {cached_tokens, cached_end - cached_tokens, prompt_tokens - cached_end};
  }
};

/// Puts live sequences' committed blocks into the prefix cache, as far as their requests allow.
class publisher {
 public:
  publisher(const manager_config& config, const sequence_retention& widest)
      : cursors(config.limits.sequences, config.block_size),
        records_(static_cast<std::size_t>(config.limits.sequences)),
        block_size_(config.block_size),
        max_useful_(widest.longest_hit(config.block_size) + 1) {}

  prefix_cursors cursors;
  std::uint64_t written_tokens = 0;  ///< Of prompts, in all.

  [[nodiscard]] request_record& operator[](int sequence) noexcept {
    return records_[static_cast<std::size_t>(sequence)];
  }
  [[nodiscard]] const request_record& operator[](int sequence) const noexcept {
    return records_[static_cast<std::size_t>(sequence)];
  }

  /// Records the tokens that follow the sequence's first `committed`, and publishes each block that they fill.
  void commit(auto& tables, const sequence_states& states, int sequence, std::int32_t committed,
              std::span<const token_id> tokens) noexcept {
    for (std::int32_t position = tables.block_start(committed); cursors.is_open(sequence); position += block_size_) {
      tokens = cursors.fill_tail(sequence, tokens);
      if (std::ssize(cursors.tail(sequence)) < block_size_) break;
      publish_tail(tables, sequence, position);
      if (states.is_on())
        publish_state(tables.pool, sequence, {position + block_size_, states.at(sequence, position + block_size_)});
    }
  }

  /// The next length after this one at which a step must end for a checkpoint, or 0.
  [[nodiscard]] std::int32_t next_checkpoint(int sequence, std::int32_t length) const noexcept {
    const request_record& request = (*this)[sequence];
    return cursors.is_open(sequence) ? request.checkpoints.next(length, request.ranges()) : 0;
  }

  /// Whether the sequence's next commits will cache its state at its prepared length.
  [[nodiscard]] bool awaits_checkpoint(int sequence, const sequence_progress& progress) const noexcept {
    return progress.committed < progress.prepared && progress.prepared % block_size_ == 0 &&
           cursors.is_open(sequence) && (*this)[sequence].wants_checkpoint(progress.prepared);
  }

  void truncate(prefix_tree& tree, int sequence, std::int32_t committed, std::int32_t length) noexcept {
    request_record& request = (*this)[sequence];
    // Tokens that replace truncated media may stand for other media, of which the cache would know nothing.
    if (request.media && length < request.media->ranges.back().end)
      request.cache_up_to = lesser(request.cache_up_to, static_cast<std::size_t>(length));
    if (length >= committed) return;
    request.answer_checkpoint = request.hit_checkpoint = no_node;
    request.truncated_from = greater(request.truncated_from, committed);
    cursors.rewind(tree, sequence, committed, length);
  }

  /// Publishes the sequence's last, partly filled block if it can, and forgets the sequence.
  request_record finish(auto& tables, int sequence, std::int32_t committed) noexcept {
    const std::int32_t position = tables.block_start(committed);
    if (!cursors.tail(sequence).empty() && tables.can_publish_partial(sequence, position))
      publish_tail(tables, sequence, position);
    stop(tables.pool.prefixes(), sequence);
    return std::exchange((*this)[sequence], {});
  }

  /// The sequence publishes nothing more. Its conversation's next turn is expected to hit up to this point.
  void stop(auto& cached, int sequence) noexcept {
    cached.mark(cursors.node(sequence), sequence_end);
    cursors.close(cached.tree(), sequence);
  }

 private:
  /// Publishes the block that starts at `position`, and moves the sequence's cursor past it.
  void publish_tail(auto& tables, int sequence, std::int32_t position) noexcept {
    auto& cached = tables.pool.prefixes();
    request_record& request = (*this)[sequence];
    const auto tail = cursors.tail(sequence);
    const std::size_t end = static_cast<std::size_t>(position) + tail.size();
    const std::int32_t exact = before_span(request.ranges(), tables.retention[sequence].exact_length());
    if (end > request.cache_up_to || std::cmp_greater(end, lesser(exact, max_useful_))) return stop(cached, sequence);

    const node_id parent = cursors.node(sequence);
    const block_key key = block_key::at(position, tail, request.ranges());
    // Below `truncated_from`, the tree branches only because this sequence took back its own tokens.
    if (position >= request.truncated_from && cached.note_branch(parent, key, request.is_resumed))
      request.rewrites_answers = true;
    if (!request.is_resumed &&
        request.prompt_tokens - static_cast<std::size_t>(position) < static_cast<std::size_t>(block_size_))
      cached.mark(parent, request.rewrites_answers ? rewritten_prompt_end : prompt_end);

    const node_id node = tables.pool.node_to_publish(parent, key, request.media, request.hints);
    if (node == no_node) return stop(cached, sequence);
    if (cached.tree().tokens(node).size() == tail.size()) {
      tables.publish(sequence, position, node, request.hints);
      written_tokens += request.extend_cached(end);
    }
    cursors.move_to(cached.tree(), sequence, node);
  }

  /// Publishes the state that the sequence may have at the end of the block that it has just published.
  void publish_state(auto& pool, int sequence, held_state state) noexcept {
    request_record& request = (*this)[sequence];
    const node_id node = cursors.node(sequence);
    if (node == no_node || state.block == no_block || !request.wants_checkpoint(state.length)) return;
    auto& cached = pool.prefixes();
    if (const block_id published = cached.state_at(node); published != no_block) {
      pool.share(published);  // as only a block in use takes hints
      cached.queue().raise(published, request.hints);
      return pool.release(published);
    }
    cached.publish(state.block, node, cached.state_kind(), request.hints);
    if (state.length == request.checkpoints.branch || request.checkpoints.is_spaced(state.length))
      cached.keep_shared(state.block);
    if (state.length == request.checkpoints.prompt_end) {
      cached.mark(node, rewritten_prompt_end);
      if (const block_id earlier = cached.state_at(request.hit_checkpoint); earlier != no_block)
        cached.supersede(earlier);
    }

    const node_id replaced =
        std::exchange(request.answer_checkpoint, request.checkpoints.contains(state.length) ? no_node : node);
    if (replaced != no_node && cached.state_at(replaced) != no_block) pool.discard(cached.state_at(replaced));
  }

  std::vector<request_record> records_;  // [sequence]
  std::int32_t block_size_;
  std::int32_t max_useful_;  // No hit goes past the policy's budget, so later blocks would only crowd the tree.
};

}  // namespace kvcache::detail
