#pragma once

#include <algorithm>
#include <chrono>
#include <kvcache/manager/manager.hpp>
#include <map>
#include <optional>
#include <random>
#include <set>

#include "support/checks.hpp"
#include "support/reference.hpp"

namespace test {

/// Drives a manager with random operations. Beside it, it keeps each sequence as a plain list, and a
/// pool whose slots hold a tag of the prefix that was written there. After every operation, all that
/// any sequence can see must have that sequence's own tags. A tag follows from all that keys depend on: the tokens so
/// far, the salt, the media and the weights. A state's blocks hold the tag of the token that it follows.
template <class Manager>
class naive_model {
 public:
  template <class Eviction>
  naive_model(kvcache::manager_config config, Eviction eviction, kvcache::token_retention retention, std::uint32_t seed,
              std::optional<kvcache::token_budget> budget = {})
      : config_(with_clock(std::move(config))),
        manager_(config_, std::move(eviction)),
        budget_(budget),
        retention_(retention),
        random_(seed),
        pool_(config_.blocks * static_cast<std::size_t>(config_.block_size)),
        words_(static_cast<std::size_t>(manager_.table_words())) {}

  [[nodiscard]] const Manager& manager() const { return manager_; }

  void run(int operations) {
    for (int done = 0; done < operations; ++done) {
      CAPTURE(done);
      operate();
      check_sequences(false);
    }
    while (!live_.empty()) release(live_.begin());
    end_offload();
    prepare();
    REQUIRE(manager_.statistics().used_blocks == 0);
    if (!hits_whole_blocks() || (config_.blocks > 100 && retention_.window == 0))
      REQUIRE(manager_.statistics().cached_tokens > 0);
  }

 private:
  // Requests with the last salt have a time to live between these two, in seconds. The others have none.
  static constexpr int expiring_salt = 2;
  static constexpr int min_life = 4;
  static constexpr int max_life = 8;
  static constexpr std::string_view salts[] = {"", "b", "expiring"};
  static constexpr kvcache::media_range images[] = {{3, 7, "cat"}, {3, 7, "dog"}, {3, 7, "owl", true}};

  struct sequence {
    kvcache::sequence_id id{};
    int salt = 0;
    int weights = 0;
    std::span<const kvcache::media_range> media{};
    tokens ids{};  // reserved ones included
    std::vector<std::uint64_t> tags{};
    int committed = 0;
    int prepared = 0;
    int rewind_floor = 0;  // it can always be truncated to here
    bool has_dropped = false;
    bool has_cut_media = false;
    bool is_caching = true;
    tokens prompt{};
    int drafts_start = 0;
    int drafts_end = 0;
    std::vector<int> tree{};    // the parents of its last tokens, until a path is accepted
    std::set<int> has_state{};  // earlier lengths that it can go back to

    [[nodiscard]] int size() const { return static_cast<int>(ids.size()); }
    [[nodiscard]] int tree_start() const { return size() - static_cast<int>(tree.size()); }
    [[nodiscard]] bool is_in_span(std::size_t length) const {
      return !media.empty() && media[0].is_bidirectional && std::cmp_less(media[0].begin, length) &&
             std::cmp_less(length, media[0].end);
    }
    [[nodiscard]] bool can_add(std::size_t added) const {
      return added == 0 || (tree.empty() && (drafts_end <= prepared || drafts_end <= drafts_start) &&
                            !is_in_span(ids.size() + added));
    }
  };
  using iterator = typename std::map<int, sequence>::iterator;

  kvcache::manager_config with_clock(kvcache::manager_config config) {
    config.prompts.clock = [this] { return std::chrono::seconds(now_); };
    return config;
  }

  int below(int limit) { return static_cast<int>(random_() % static_cast<std::uint32_t>(limit)); }
  static std::size_t count(int number) { return static_cast<std::size_t>(number); }
  [[nodiscard]] bool is_lossy(std::size_t position) const {
    return retention_.window != 0 && position >= count(retention_.sinks + retention_.window);
  }

  void operate() {
    ++operations_since_prepare_;
    if (below(500) == 0) return invalidate();
    const int action = below(25);
    if (action == 19) return below(3) == 0 ? wait() : offload();
    if (action == 20) return below(2) == 0 ? load() : end_offload();
    if (action < 2 || live_.empty()) return admit();
    if (action < 6) return prepare();
    const auto chosen = std::next(live_.begin(), below(static_cast<int>(live_.size())));
    if (action < 9) return reserve(chosen->second);
    if (action < 12) return commit(chosen->second);
    if (action < 13) return fork(chosen->second);
    if (action < 14) return truncate(chosen->second);
    if (action < 16) return release(chosen);
    if (action < 17) return reserve_several();
    if (action < 19) return catch_up(chosen->second);
    if (action > 21)
      return chosen->second.tree.empty() && action == 22 ? draft(chosen->second) : accept(chosen->second);
    below(3) == 0 ? save_and_restore(chosen->second) : release(chosen);
  }

  [[nodiscard]] std::size_t available() const {
    return manager_.statistics().free_blocks + manager_.statistics().idle_blocks;
  }

  void extend(sequence& target, kvcache::token_id token) {
    // No other request may ever be given a lossy value, so each gets a tag of its own.
    const std::size_t parent =
        target.tree.empty() ? target.tags.size() : count(target.tree_start() + target.tree.back() + 2);
    std::uint64_t before = parent == 0 ? mix(mix(0, target.salt), target.weights) : target.tags[parent - 1];
    if (!target.media.empty() && target.media[0].begin == std::ssize(target.ids))
      before = mix(before, target.media[0].digest[0]);
    const bool is_private = is_lossy(target.ids.size()) || target.has_cut_media;
    target.tags.push_back(mix(mix(before, 0), is_private ? ++lossy_values_ : token));
    target.ids.push_back(token);
  }

  /// A refusal must be needed, going by a generous bound, and must change nothing.
  void check_refusal(const kvcache::cache_statistics& before, int new_tokens, int states = 1) {
    REQUIRE(manager_.statistics() == before);
    const int max_blocks =
        (new_tokens / config_.block_size + 2) * manager_.groups().size() + states * config_.state_parts;
    REQUIRE(before.free_blocks + before.idle_blocks < count(max_blocks));
  }

  /// It may be less while copies are due, since a copy of a copy shares the first one's source.
  void check_taken(const kvcache::cache_statistics& before, std::size_t promised) {
    const kvcache::cache_statistics now = manager_.statistics();
    REQUIRE(now.used_blocks <= before.used_blocks + promised + count(config_.state_parts));  // a checkpoint's copy
    if (operations_since_prepare_ == 1 && !has_states()) REQUIRE(now.used_blocks == before.used_blocks + promised);
  }

  /// Mostly one that begins like an earlier sequence.
  sequence random_prompt() {
    sequence fresh{.salt = below(3), .weights = weights_};
    tokens ids;
    if (!history_.empty() && below(4) > 0) {
      const sequence& old =
          history_[history_.size() - 1 - count(below(std::min(static_cast<int>(history_.size()), 30)))];
      ids.assign(old.ids.begin(), old.ids.begin() + std::clamp(old.committed - below(6), 0, 40));
      if (below(5) > 0) fresh.salt = old.salt;
      fresh.media = old.media;
    }
    for (int extra = below(14); extra > 0; --extra) ids.push_back(below(3));
    if (below(8) == 0) fresh.media = {&images[below(3)], 1};
    if (std::ssize(ids) < images[0].end) fresh.media = {};
    for (const kvcache::token_id token : ids) extend(fresh, token);
    return fresh;
  }

  std::chrono::seconds life_of(const sequence& asked) {
    if (asked.salt != expiring_salt) return {};
    return std::chrono::seconds(below(2) == 0 ? min_life : max_life);
  }

  void admit() {
    sequence fresh = random_prompt();
    const kvcache::request_options options{
        .salt = salts[fresh.salt],
        .media = fresh.media,
        .time_to_live = life_of(fresh),
        .priority = static_cast<kvcache::cache_priority>(below(5) == 0 ? below(3) - 1 : 0),
        .chunk = below(2) == 0 ? SIZE_MAX : count(1 + below(9)),
        .is_resumed = below(8) == 0,
        .is_deferred = below(4) == 0};
    const kvcache::cache_statistics before = manager_.statistics();
    const std::size_t probed = manager_.probe(fresh.ids, options);
    check_hit(fresh, probed);
    const auto chunk_from = [&](std::size_t hit) {
      const std::size_t end = hit + std::min(options.chunk, fresh.ids.size() - hit);
      if (!fresh.is_in_span(end)) return end - hit;
      return count(std::cmp_less(hit, images[2].begin) ? images[2].begin : images[2].end) - hit;
    };
    const std::size_t first_chunk = chunk_from(probed);
    const std::size_t needed = manager_.blocks_needed(fresh.ids, probed + first_chunk, options);
    const std::size_t room = available();
    const auto admitted = manager_.admit(fresh.ids, options);
    if (std::ssize(live_) == config_.limits.sequences) {
      REQUIRE(!admitted);
      return;
    }
    const bool got_hit = admitted && admitted->cached_tokens == probed;
    REQUIRE((got_hit == (needed <= room) || (got_hit && has_states())));  // a checkpoint may shorten the chunk
    if (!admitted) return check_refusal(before, static_cast<int>(chunk_from(0)));

    REQUIRE(admitted->cached_tokens <= probed);
    if (before.free_blocks > 50 * count(manager_.groups().size())) REQUIRE(admitted->cached_tokens == probed);
    const std::size_t end = admitted->cached_tokens + admitted->reserved_tokens;
    const std::size_t chunk = options.is_deferred ? 0 : chunk_from(admitted->cached_tokens);
    REQUIRE(!fresh.is_in_span(end));
    if (admitted->reserved_tokens != chunk)
      REQUIRE((has_states() && admitted->reserved_tokens < chunk && end == block_start(end)));
    if (needed <= room && !options.is_deferred) check_taken(before, needed);
    REQUIRE(manager_.statistics().requests == before.requests + (options.is_resumed ? 0 : 1));
    fresh.prompt = fresh.ids;
    fresh.id = admitted->id;
    fresh.committed = fresh.prepared = fresh.rewind_floor = static_cast<int>(admitted->cached_tokens);
    fresh.ids.resize(admitted->cached_tokens + admitted->reserved_tokens);
    fresh.tags.resize(fresh.ids.size());
    live_[fresh.id.index] = fresh;
    note_held(fresh);
  }

  /// A hit never exceeds what was committed, or ends on a block that has expired. Until something is reclaimed, it
  /// covers what was published and cannot have expired.
  void check_hit(const sequence& asked, std::size_t hit) {
    const auto known = [&](const auto& is_known) {
      std::size_t length = 0;
      while (length + 1 < asked.tags.size() && !is_lossy(length + 1) && is_known(asked.tags[length])) ++length;
      if (hits_whole_blocks()) length = block_start(length);
      if (asked.is_in_span(length)) length = count(images[2].begin);
      return hits_whole_blocks() ? block_start(length) : length;
    };
    const bool expires = asked.salt == expiring_salt;
    REQUIRE(hit <= known([&](std::uint64_t tag) { return committed_.contains(tag); }));
    if (hits_whole_blocks()) REQUIRE(hit == block_start(hit));
    REQUIRE(!asked.is_in_span(hit));
    if (expires && hit > 0) REQUIRE(last_held_.at(asked.tags[block_start(hit - 1)]) + max_life > now_);
    if (manager_.statistics().reclaimed_blocks > 0) return;
    if (has_states()) {
      for (std::size_t length = hit + 1; length < asked.tags.size() && !expires && !is_lossy(length); ++length)
        REQUIRE(!checkpoints_.contains(asked.tags[length - 1]));
      return;
    }
    REQUIRE(hit >= known([&](std::uint64_t tag) {
              return published_at_.contains(tag) && (!expires || published_at_.at(tag) + min_life > now_);
            }));
  }

  [[nodiscard]] bool drops_tokens() const {
    return retention_.window != 0 || !config_.model.windows.empty() || !config_.model.layer_specs.empty();
  }
  [[nodiscard]] bool is_staged() const { return config_.staging_parts > 0; }
  [[nodiscard]] bool has_states() const { return config_.state_parts > 0; }
  [[nodiscard]] bool hits_whole_blocks() const { return is_staged() || has_states(); }
  [[nodiscard]] std::size_t block_start(std::size_t position) const {
    return position - position % count(config_.block_size);
  }

  void note_held(const sequence& holder) {
    for (const std::uint64_t tag : holder.tags) last_held_[tag] = now_;
  }

  /// A copy that is due holds its source, so the copies are made first.
  void wait() {
    prepare();
    now_ += below(6);
    for (const auto& [row, target] : live_) note_held(target);
    note_held(offloaded_);
  }

  void invalidate() {
    manager_.invalidate();
    ++weights_;
    REQUIRE(manager_.statistics().idle_blocks == 0);
    for (auto& [row, target] : live_) target.is_caching = false;
  }

  [[nodiscard]] kvcache::detail::prompt_ref cacheable(const sequence& asked) {
    const auto usable = count(manager_.transfers()->reusable(asked.ids.size(), {}));
    return {{salts[asked.salt], ""}, std::span(asked.ids).first(usable), asked.media};
  }

  static std::uint64_t state_tag(const sequence& owner, int length, int part) {
    return length == 0 ? 0 : mix(owner.tags.at(count(length - 1)), -1 - part);
  }

  /// Calls `visit(slot, tag)` for each token of the leased blocks.
  void for_each_leased(const sequence& owner, const std::vector<kvcache::detail::lease>& leases, const auto& visit) {
    for (const kvcache::detail::lease& held : leases) {
      if (held.kind == kvcache::detail::lease::checkpoint) {
        for (int part = 0; const kvcache::block_id block : held.blocks)
          visit(*(pool_.begin() + first_slot(block)), state_tag(owner, held.position + config_.block_size, part++));
        continue;
      }
      int group = kinds_of(manager_.groups())[count(held.kind)].first_group;
      for (const kvcache::block_id block : held.blocks) {
        for (int offset = 0; offset < config_.block_size; ++offset)
          visit(*(pool_.begin() + first_slot(block) + offset),
                mix(owner.tags.at(count(held.position + offset)), group));
        ++group;
      }
    }
  }

  /// Pins a prompt's blocks as the tiers do, until a later operation.
  void offload() {
    end_offload();
    offloaded_ = random_prompt();
    manager_.transfers()->pin(cacheable(offloaded_), leases_, below(2) == 0);
    note_held(offloaded_);
  }

  void end_offload() {
    int wrong = 0;
    for_each_leased(offloaded_, leases_, [&](std::uint64_t slot, std::uint64_t tag) { wrong += slot != tag ? 1 : 0; });
    REQUIRE(wrong == 0);
    manager_.transfers()->release(std::exchange(leases_, {}));
    offloaded_ = {};
  }

  /// Fills and publishes all of a prompt's full blocks, as if a store had them.
  void load() {
    const sequence asked = random_prompt();
    const kvcache::detail::prompt_ref prompt = cacheable(asked);
    const std::size_t end = block_start(prompt.tokens.size());
    if (end / count(config_.block_size) * count(manager_.groups().size()) > available()) return;
    const auto port = manager_.transfers();
    const std::int64_t life = std::chrono::nanoseconds(life_of(asked)).count();
    std::map<std::pair<std::string_view, int>, int> first_kinds;  // by keep rule
    for (const auto& kind : cached_kinds(kinds_of(manager_.groups())))
      first_kinds.emplace(std::pair(kind.keeps.name(), kind.keeps.tokens()), kind.index);
    std::vector<kvcache::detail::lease> leases;
    for (int position = 0; count(position) < end; position += config_.block_size) {
      for (const auto& [rule, kind] : first_kinds)
        port->allocate(leases.emplace_back(kvcache::detail::lease{position, kind, life}));
    }
    for_each_leased(asked, leases, [](std::uint64_t& slot, std::uint64_t tag) { slot = tag; });
    std::vector<const kvcache::detail::lease*> loaded;
    loaded.reserve(leases.size());
    for (const auto& each : leases) loaded.push_back(&each);
    port->publish(prompt, kvcache::detail::own(asked.media), {life}, loaded);
    port->release(leases);
    committed_.insert(asked.tags.begin(), asked.tags.begin() + static_cast<std::ptrdiff_t>(end));
    note_held(asked);
  }

  void save_and_restore(const sequence& saved) {
    if (saved.committed != std::ssize(saved.ids)) return;
    const auto port = manager_.transfers();
    kvcache::detail::sequence_snapshot snapshot = port->snapshot(saved.id);
    std::vector<std::uint64_t> stored;
    std::vector<std::vector<kvcache::block_id>*> lists{&snapshot.state};
    for (auto& part : snapshot.kinds) lists.push_back(&part.blocks);
    for (auto* blocks : lists) {
      for (const kvcache::block_id block : std::exchange(*blocks, {}))
        std::copy_n(pool_.begin() + first_slot(block), config_.block_size, std::back_inserter(stored));
    }
    REQUIRE(port->mismatch(snapshot) == nullptr);
    const auto id = port->restore(snapshot);
    if (!id) {
      REQUIRE(
          (std::ssize(live_) == config_.limits.sequences || stored.size() / count(config_.block_size) > available()));
      return;
    }
    auto next = stored.begin();
    for (const auto* blocks : lists) {
      for (const kvcache::block_id block : *blocks) {
        std::copy_n(next, config_.block_size, pool_.begin() + first_slot(block));
        next += config_.block_size;
      }
    }
    sequence& restored = live_[id->index] = saved;
    restored.id = *id;
    restored.prompt = saved.ids;
    restored.is_caching = false;
  }

  /// Mostly with the rest of its prompt, while there is any.
  void grow(sequence& target, std::size_t added) {
    for (; added > 0; --added)
      extend(target,
             target.ids.size() < target.prompt.size() && below(9) > 0 ? target.prompt[target.ids.size()] : below(3));
  }

  void reserve(sequence& target) {
    int added = below(4) == 0 ? below(12) : 1;
    if (below(2) == 0) added = static_cast<int>(manager_.next_chunk(target.id, count(added)));
    const kvcache::cache_statistics before = manager_.statistics();
    if (!target.can_add(count(added))) {
      REQUIRE_THROWS_AS(manager_.reserve(target.id, count(added)), kvcache::usage_error);
      return;
    }
    const std::size_t needed = manager_.blocks_needed(target.id, target.ids.size() + count(added));
    if (!manager_.reserve(target.id, count(added))) return check_refusal(before, added);
    if (!drops_tokens() && !is_staged()) check_taken(before, needed);
    grow(target, count(added));
  }

  /// Adds a chain or a tree of drafts.
  void draft(sequence& target) {
    std::vector<int> parents(count(1 + below(5)));
    if (!target.can_add(parents.size()) || (!target.media.empty() && target.size() < target.media[0].end)) return;
    for (int index = 0; int& parent : parents) parent = below(++index) - 1;
    const bool is_tree = retention_.window == 0 && below(2) == 0;
    const auto added = static_cast<int>(parents.size());
    const kvcache::cache_statistics before = manager_.statistics();
    if (!(is_tree ? manager_.reserve_drafts(target.id, parents) : manager_.reserve_drafts(target.id, parents.size())))
      return check_refusal(before, added, added);
    target.drafts_start = target.size();
    for (const int parent : parents) {
      target.has_state.insert(target.size());
      if (is_tree) target.tree.push_back(parent);
      extend(target, below(3));
    }
    target.drafts_end = target.size();
  }

  /// Accepts the path to a random draft, or none, and moves its tags as `move_drafts` would.
  void accept(sequence& target) {
    if (target.tree.empty() || target.prepared < target.size()) {
      REQUIRE_THROWS_AS(manager_.accept(target.id, {}), kvcache::usage_error);
      return;
    }
    std::vector<int> path;
    for (int last = below(static_cast<int>(target.tree.size()) + 1) - 1; last >= 0; last = target.tree[count(last)])
      path.insert(path.begin(), last);
    const kvcache::draft_path accepted = manager_.accept(target.id, path);
    const int first = target.tree_start();
    REQUIRE((accepted.first == first && accepted.count == std::ssize(path)));
    for (int index = 0; index < accepted.count; ++index) {
      target.ids[count(first + index)] = target.ids[count(first + path[count(index)])];
      target.tags[count(first + index)] = target.tags[count(first + path[count(index)])];
      for (int group = 0; group < manager_.groups().size(); ++group) {
        const auto table = manager_.table_in(words_.data()).of_group(group);
        const auto slot = [&](int position) {
          const int entry = kvcache::find_entry(table, accepted.table_row, position, config_.block_size);
          return pool_.begin() + first_slot(table.entry(accepted.table_row, entry).block) +
                 position % config_.block_size;
        };
        *slot(first + index) = *slot(first + accepted.drafts[index]);
      }
    }
    cut(target, first + accepted.count);
  }

  void reserve_several() {
    std::vector<kvcache::reservation> wanted;
    std::size_t tokens_at_most = 0;
    for (const auto& [row, target] : live_) {
      const std::size_t added = count(below(6));
      if (below(4) == 0 || !target.can_add(added)) continue;
      wanted.push_back({target.id, added});
      tokens_at_most += wanted.back().tokens + 2 * count(config_.block_size);
    }
    const kvcache::cache_statistics before = manager_.statistics();
    if (!manager_.reserve(wanted))
      return check_refusal(before, static_cast<int>(tokens_at_most), static_cast<int>(wanted.size()));
    for (const auto [id, added] : wanted) grow(live_.at(id.index), added);
  }

  void catch_up(sequence& target) {
    if (target.committed != std::ssize(target.ids)) {
      REQUIRE_THROWS_AS(manager_.catch_up(target.id, target.prompt), kvcache::usage_error);
      return;
    }
    if (target.has_cut_media ||
        std::mismatch(target.ids.begin(), target.ids.end(), target.prompt.begin(), target.prompt.end()).first !=
            target.ids.end())
      return;
    const std::size_t length = manager_.catch_up(target.id, target.prompt);
    REQUIRE(length >= target.ids.size());
    if (length == target.ids.size()) return;
    REQUIRE(length < target.prompt.size());
    while (target.ids.size() < length) extend(target, target.prompt[target.ids.size()]);
    REQUIRE(committed_.contains(target.tags.back()));
    target.committed = target.prepared = target.rewind_floor = static_cast<int>(length);
    note_held(target);
  }

  void prepare() {
    const kvcache::step_plan& plan = manager_.prepare();
    operations_since_prepare_ = 0;
    for (const kvcache::table_edit& edit : plan.table_edits)
      std::copy_n(edit.words, kvcache::table_edit::line_words, words_.begin() + edit.first_word);
    std::set<kvcache::block_id> targets;
    for (const auto [from, to] : plan.copies) REQUIRE(targets.insert(to).second);
    for (const auto [from, to] : plan.copies) {
      REQUIRE(!targets.contains(from));
      std::copy_n(pool_.begin() + first_slot(from), config_.block_size, pool_.begin() + first_slot(to));
    }

    for (const kvcache::block_id block : plan.zeroed_blocks) pool_.at(static_cast<std::size_t>(first_slot(block))) = 0;

    auto slot = plan.slots.begin();
    for (const kvcache::batch_row& row : plan.rows) {
      sequence& target = live_.at(row.table_row);
      REQUIRE(row.length - row.tokens == target.prepared);
      REQUIRE(row.has_holes == target.has_dropped);
      check_masks(plan, row, target);
      for (; target.prepared < row.length; ++target.prepared) {
        if (target.has_dropped) target.tags.at(count(target.prepared)) = mix(0, ++lossy_values_);
        for (int group = 0; group < manager_.groups().size(); ++group)
          pool_.at(static_cast<std::size_t>(*slot++)) = mix(target.tags.at(count(target.prepared)), group);
      }
      if (has_states()) update_states(plan, row, target);
    }
    for (const auto& [index, target] : live_) REQUIRE(target.prepared == std::ssize(target.ids));
    check_contents();

    std::vector<float> mass(count(plan.masses));
    for (float& share : mass) share = static_cast<float>(below(100));
    manager_.observe(plan, mass);
  }

  /// A draft's position is its depth, and a token in a span sees to the span's end.
  static void check_masks(const kvcache::step_plan& plan, const kvcache::batch_row& row, const sequence& target) {
    REQUIRE(row.tree.count == std::ssize(target.tree));
    for (int position = target.prepared; position < row.length; ++position) {
      const std::size_t token = count(row.first_token + position - target.prepared);
      int depth = 0;
      std::uint64_t ancestors = 0;
      for (int each = position - target.tree_start(); each >= 0; each = target.tree[count(each)], ++depth)
        ancestors |= std::uint64_t{1} << count(each);
      REQUIRE(plan.positions[token] == (depth == 0 ? position : target.tree_start() + depth - 1));
      if (depth > 0) REQUIRE(plan.ancestors.at(count(row.tree.first + position - target.tree_start())) == ancestors);
      const int last_seen = plan.mask_positions.empty() ? position : plan.mask_positions[token];
      REQUIRE(last_seen == (target.is_in_span(count(position + 1)) ? images[2].end - 1 : position));
    }
  }

  /// The row's last state must arrive as the one before the row. All are then overwritten, as an engine would.
  void update_states(const kvcache::step_plan& plan, const kvcache::batch_row& row, const sequence& target) {
    for (int state = 0; state < row.states.count; ++state) {
      for (int part = 0; part < config_.state_parts; ++part) {
        const kvcache::block_id block =
            plan.state_blocks.at(count((row.states.first + state) * plan.state_parts + part));
        std::uint64_t& slot = pool_.at(static_cast<std::size_t>(first_slot(block)));
        if (state == row.states.count - 1) REQUIRE(slot == state_tag(target, row.length - row.tokens, part));
        slot = state_tag(target, row.length - (row.states.count - 1 - state), part);
      }
    }
    REQUIRE(row.states.count >= 1);
  }

  void commit(sequence& target) {
    const int most = std::min(target.prepared, target.tree_start()) - target.committed;
    const int added = most - (below(4) == 0 ? below(most + 1) : 0);
    if (target.prepared > target.tree_start()) {
      REQUIRE_THROWS_AS(manager_.commit(target.id, std::span(target.ids).subspan(count(target.committed))),
                        kvcache::usage_error);
    }
    const std::uint64_t dropped = manager_.statistics().dropped_blocks;
    manager_.commit(target.id, std::span(target.ids).subspan(count(target.committed), count(added)));
    const std::size_t first_new = block_start(count(target.committed));
    target.committed += added;
    target.has_dropped = target.has_dropped || manager_.statistics().dropped_blocks > dropped;
    for (int group = 0; budget_ && group < manager_.groups().size(); ++group) {
      const int next = target.committed / config_.block_size * config_.block_size;
      REQUIRE(kvcache::find_entry(manager_.table(group), target.id.index, next, config_.block_size) <
              budget_->tokens / config_.block_size);
    }
    target.rewind_floor = std::max(target.rewind_floor, target.committed - config_.limits.rewind);
    committed_.insert(target.tags.begin(), target.tags.begin() + target.committed);
    note_held(target);
    // With retention, a sequence that was ever lossy has stopped publishing.
    if (retention_.window == 0 && !budget_ && target.is_caching && !target.has_cut_media) {
      for (std::size_t position = first_new; position < block_start(count(target.committed)); ++position)
        published_at_.emplace(target.tags[position], now_);
    }
    std::erase_if(target.has_state, [&](int length) { return length < target.committed; });
    note_checkpoint(target, added);
    history_.push_back(target);
  }

  /// A step that ends on the prompt's last boundary must leave a checkpoint, where the pool has room to spare.
  void note_checkpoint(const sequence& target, int added) {
    const auto length = count(target.committed);
    if (added > 0 && target.committed == target.size() && !target.prompt.empty() && target.is_caching &&
        !target.has_cut_media && length == block_start(target.prompt.size() - 1) && retention_.window == 0 &&
        config_.blocks > 1000 && !replaceable_.contains(target.tags.back()))
      checkpoints_.insert(target.tags.back());
    // An answer's checkpoint lasts only until its next.
    for (std::size_t end = std::max<std::size_t>(target.prompt.size(), 1); end <= length; ++end)
      replaceable_.insert(target.tags[end - 1]);
  }

  void fork(sequence& parent) {
    if (parent.committed != std::ssize(parent.ids)) {
      REQUIRE_THROWS_AS(manager_.fork(parent.id), kvcache::usage_error);
    } else if (const auto child = manager_.fork(parent.id)) {
      (live_[child->index] = parent).id = *child;
    } else {
      REQUIRE(std::ssize(live_) == config_.limits.sequences);
    }
  }

  void truncate(sequence& target) {
    int length = std::max(0, static_cast<int>(target.ids.size()) - below(12));
    const kvcache::cache_statistics before = manager_.statistics();
    const auto min_length = static_cast<int>(manager_.min_length(target.id));
    if (!has_states()) REQUIRE(min_length <= target.rewind_floor);
    if (length > target.tree_start() || target.is_in_span(count(length))) return;
    const bool may_lack_state =
        has_states() && 0 < length && length < target.prepared && !target.has_state.contains(length);
    try {
      const std::size_t kept = manager_.truncate(target.id, count(length));
      if (kept != count(length)) REQUIRE((is_staged() && length < min_length && kept == block_start(count(length))));
      if (config_.block_size > 1 && !is_staged()) REQUIRE(length != min_length - 1);
      length = static_cast<int>(kept);
    } catch (const kvcache::usage_error&) {
      REQUIRE(length < min_length);
      REQUIRE((length < target.rewind_floor || may_lack_state));
      REQUIRE((drops_tokens() || target.is_in_span(block_start(count(length)))));
      REQUIRE(manager_.statistics() == before);
      return;
    }
    cut(target, length);
  }

  static void cut(sequence& target, int length) {
    target.ids.resize(count(length));
    target.tags.resize(count(length));
    target.tree.clear();
    target.drafts_end = std::min(target.drafts_end, length);
    std::erase_if(target.has_state, [&](int kept) { return kept >= length; });
    target.committed = std::min(target.committed, length);
    target.prepared = std::min(target.prepared, length);
    target.rewind_floor = std::min(target.rewind_floor, length);
    if (!target.media.empty() && length < target.media[0].end) target.has_cut_media = true;
  }

  void release(iterator chosen) {
    const bool is_settled = below(2) == 0;
    if (is_settled) prepare();
    const std::size_t promised = available() + manager_.blocks_freed_by(chosen->second.id);
    manager_.release(chosen->second.id);
    REQUIRE((is_settled ? available() == promised : available() >= promised));
    live_.erase(chosen);
  }

  [[nodiscard]] std::ptrdiff_t first_slot(kvcache::block_id block) const {
    return std::ptrdiff_t{index_of(block)} * config_.block_size;
  }

  /// Calls `visit(group, position, slot)` for all that a sequence's queries from `committed` on see. The slot is -1 if
  /// it has none.
  template <class Visit>
  void for_each_visible(const sequence& target, const typename Manager::table_type& tables, const Visit& visit) const {
    const auto places = manager_.groups().places();
    for (int group = 0; group < manager_.groups().size(); ++group) {
      const auto place = std::find_if(places.begin(), places.end(),
                                      [&](auto each) { return each.group == group && each.stores_tokens(); });
      const auto table = tables.of_group(group);
      std::vector<std::ptrdiff_t> slots(target.ids.size() + count(config_.block_size), -1);
      for (int index = 0; index < table.size(target.id.index); ++index) {
        const kvcache::table_entry entry = table.entry(target.id.index, index);
        for (int offset = 0; offset < config_.block_size; ++offset)
          slots.at(count(entry.first_position + offset)) = first_slot(entry.block) + offset;
      }
      // A group without layers has staged keys, which are those of the query's own block.
      const std::vector<int> seen =
          place != places.end()
              ? seen_by(target.committed, place->window, retention_.sinks, retention_.window, place->chunk)
              : seen_by(target.committed, target.committed % config_.block_size + 1);
      for (const int position : seen) {
        const bool may_be_dropped = budget_ && target.has_dropped && position >= budget_->sinks &&
                                    position <= target.committed - budget_->recent;
        if (position < target.committed && !(may_be_dropped && slots[count(position)] < 0))
          visit(group, position, slots[count(position)]);
      }
      for (int position = target.committed; position < std::ssize(target.ids); ++position)
        visit(group, position, slots[count(position)]);
    }
  }

  /// Until copies are `settled`, their sources are in use too.
  void check_sequences(bool settled) const {
    std::set<kvcache::block_id> held;
    for (const kvcache::detail::lease& each : leases_) held.insert(each.blocks.begin(), each.blocks.end());
    int missing = 0;
    for (const auto& [row, target] : live_) {
      REQUIRE(manager_.length(target.id) == count(target.committed));
      for_each_visible(target, manager_.table(0), [&](int, int, std::ptrdiff_t slot) { missing += slot < 0 ? 1 : 0; });
      for (int group = 0; group < manager_.groups().size(); ++group) {
        for (int index = 0; index < manager_.table(group).size(row); ++index)
          held.insert(manager_.table(group).entry(row, index).block);
      }
    }
    REQUIRE(missing == 0);
    const kvcache::cache_statistics now = manager_.statistics();
    REQUIRE(now.sequences == live_.size());
    REQUIRE(now.used_blocks >= held.size());
    if (!settled) return;
    std::size_t most_states = 0;  // one for each uncommitted length, and none that is left over
    for (const auto& [row, target] : live_) most_states += count(1 + target.size() - target.committed);
    REQUIRE(now.used_blocks - held.size() <= most_states * count(config_.state_parts));
  }

  /// Reads through the back end's copy of the tables.
  void check_contents() {
    int wrong = 0;
    for (const auto& entry : live_) {
      for_each_visible(
          entry.second, manager_.table_in(words_.data()), [&](int group, int position, std::ptrdiff_t slot) {
            wrong += pool_.at(static_cast<std::size_t>(slot)) != mix(entry.second.tags[count(position)], group) ? 1 : 0;
          });
    }
    REQUIRE(wrong == 0);
    check_sequences(true);
  }

  int now_ = 0;  // in seconds
  kvcache::manager_config config_;
  Manager manager_;
  std::optional<kvcache::token_budget> budget_;
  kvcache::token_retention retention_;
  std::mt19937 random_;
  std::vector<std::uint64_t> pool_;
  std::vector<std::int32_t> words_;
  std::map<int, sequence> live_;
  std::vector<sequence> history_;
  std::set<std::uint64_t> committed_;
  std::set<std::uint64_t> checkpoints_;
  std::set<std::uint64_t> replaceable_;
  std::map<std::uint64_t, int> published_at_;  // for the first time
  std::map<std::uint64_t, int> last_held_;
  sequence offloaded_;
  std::vector<kvcache::detail::lease> leases_;  // on its blocks
  int weights_ = 0;
  std::int64_t lossy_values_ = 1000;
  int operations_since_prepare_ = 0;
};

}  // namespace test
