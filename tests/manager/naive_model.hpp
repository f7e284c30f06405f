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
/// far, the salt, the media and the weights.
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
    if (!is_staged() || (config_.blocks > 100 && retention_.window == 0))
      REQUIRE(manager_.statistics().cached_tokens > 0);
  }

 private:
  // Requests with the last salt have a time to live between these two, in seconds. The others have none.
  static constexpr int expiring_salt = 2;
  static constexpr int min_life = 4;
  static constexpr int max_life = 8;
  static constexpr std::string_view salts[] = {"", "b", "expiring"};
  static constexpr kvcache::media_range images[] = {{3, 7, "cat"}, {3, 7, "dog"}};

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
    const int action = below(22);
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
    below(3) == 0 ? save_and_restore(chosen->second) : release(chosen);
  }

  [[nodiscard]] std::size_t available() const {
    return manager_.statistics().free_blocks + manager_.statistics().idle_blocks;
  }

  void extend(sequence& target, kvcache::token_id token) {
    // No other request may ever be given a lossy value, so each gets a tag of its own.
    std::uint64_t before = target.tags.empty() ? mix(mix(0, target.salt), target.weights) : target.tags.back();
    if (!target.media.empty() && target.media[0].begin == std::ssize(target.ids))
      before = mix(before, target.media[0].digest[0]);
    const bool is_private = is_lossy(target.ids.size()) || target.has_cut_media;
    target.tags.push_back(mix(mix(before, 0), is_private ? ++lossy_values_ : token));
    target.ids.push_back(token);
  }

  /// A refusal must be needed, going by a generous bound, and must change nothing.
  void check_refusal(const kvcache::cache_statistics& before, int new_tokens) {
    REQUIRE(manager_.statistics() == before);
    const int max_blocks = (new_tokens / config_.block_size + 2) * manager_.groups().size();
    REQUIRE(before.free_blocks + before.idle_blocks < count(max_blocks));
  }

  /// It may be less while copies are due, since a copy of a copy shares the first one's source.
  void check_taken(const kvcache::cache_statistics& before, std::size_t promised) {
    const kvcache::cache_statistics now = manager_.statistics();
    REQUIRE(now.used_blocks <= before.used_blocks + promised);
    if (operations_since_prepare_ == 1) REQUIRE(now.used_blocks == before.used_blocks + promised);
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
    if (below(8) == 0) fresh.media = {&images[below(2)], 1};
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
    const std::size_t first_chunk = std::min(options.chunk, fresh.ids.size() - probed);
    const std::size_t needed = manager_.blocks_needed(fresh.ids, probed + first_chunk, options);
    const std::size_t room = available();
    const auto admitted = manager_.admit(fresh.ids, options);
    if (std::ssize(live_) == config_.limits.sequences) {
      REQUIRE(!admitted);
      return;
    }
    REQUIRE((admitted && admitted->cached_tokens == probed) == (needed <= room));
    if (!admitted) return check_refusal(before, static_cast<int>(std::min(fresh.ids.size(), options.chunk)));

    REQUIRE(admitted->cached_tokens <= probed);
    if (before.free_blocks > 50 * count(manager_.groups().size())) REQUIRE(admitted->cached_tokens == probed);
    REQUIRE(admitted->reserved_tokens ==
            (options.is_deferred ? 0 : std::min(options.chunk, fresh.ids.size() - admitted->cached_tokens)));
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
      return is_staged() ? block_start(length) : length;
    };
    const bool expires = asked.salt == expiring_salt;
    REQUIRE(hit <= known([&](std::uint64_t tag) { return committed_.contains(tag); }));
    if (is_staged()) REQUIRE(hit == block_start(hit));
    if (expires && hit > 0) REQUIRE(last_held_.at(asked.tags[block_start(hit - 1)]) + max_life > now_);
    if (manager_.statistics().reclaimed_blocks > 0) return;
    REQUIRE(hit >= known([&](std::uint64_t tag) {
              return published_at_.contains(tag) && (!expires || published_at_.at(tag) + min_life > now_);
            }));
  }

  [[nodiscard]] bool drops_tokens() const {
    return retention_.window != 0 || !config_.model.windows.empty() || !config_.model.layer_specs.empty();
  }
  [[nodiscard]] bool is_staged() const { return config_.staging_parts > 0; }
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

  /// Calls `visit(slot, tag)` for each token of the leased blocks.
  void for_each_leased(const sequence& owner, const std::vector<kvcache::detail::lease>& leases, const auto& visit) {
    for (const kvcache::detail::lease& held : leases) {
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
    for (auto& part : snapshot.kinds) {
      for (const kvcache::block_id block : std::exchange(part.blocks, {}))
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
    for (const auto& part : snapshot.kinds) {
      for (const kvcache::block_id block : part.blocks) {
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
    const int added = below(4) == 0 ? below(12) : 1;
    const kvcache::cache_statistics before = manager_.statistics();
    const std::size_t needed = manager_.blocks_needed(target.id, target.ids.size() + count(added));
    if (!manager_.reserve(target.id, count(added))) return check_refusal(before, added);
    if (!drops_tokens() && !is_staged()) check_taken(before, needed);
    grow(target, count(added));
  }

  void reserve_several() {
    std::vector<kvcache::reservation> wanted;
    std::size_t tokens_at_most = 0;
    for (const auto& [row, target] : live_) {
      if (below(4) == 0) continue;
      wanted.push_back({target.id, count(below(6))});
      tokens_at_most += wanted.back().tokens + 2 * count(config_.block_size);
    }
    const kvcache::cache_statistics before = manager_.statistics();
    if (!manager_.reserve(wanted)) return check_refusal(before, static_cast<int>(tokens_at_most));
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

    auto slot = plan.slots.begin();
    for (const kvcache::batch_row& row : plan.rows) {
      sequence& target = live_.at(row.table_row);
      REQUIRE(row.length - row.tokens == target.prepared);
      REQUIRE(row.has_holes == target.has_dropped);
      for (; target.prepared < row.length; ++target.prepared) {
        if (target.has_dropped) target.tags.at(count(target.prepared)) = mix(0, ++lossy_values_);
        for (int group = 0; group < manager_.groups().size(); ++group)
          pool_.at(static_cast<std::size_t>(*slot++)) = mix(target.tags.at(count(target.prepared)), group);
      }
    }
    for (const auto& [index, target] : live_) REQUIRE(target.prepared == std::ssize(target.ids));
    check_contents();

    std::vector<float> mass(count(plan.masses));
    for (float& share : mass) share = static_cast<float>(below(100));
    manager_.observe(plan, mass);
  }

  void commit(sequence& target) {
    const int added =
        target.prepared - target.committed - (below(4) == 0 ? below(target.prepared - target.committed + 1) : 0);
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
    history_.push_back(target);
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
    REQUIRE(min_length <= target.rewind_floor);
    try {
      const std::size_t kept = manager_.truncate(target.id, count(length));
      if (kept != count(length)) REQUIRE((is_staged() && length < min_length && kept == block_start(count(length))));
      if (config_.block_size > 1 && !is_staged()) REQUIRE(length != min_length - 1);
      length = static_cast<int>(kept);
    } catch (const kvcache::usage_error&) {
      REQUIRE(length < min_length);
      REQUIRE(length < target.rewind_floor);
      REQUIRE(drops_tokens());
      REQUIRE(manager_.statistics() == before);
      return;
    }
    target.ids.resize(count(length));
    target.tags.resize(count(length));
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
      const auto place = std::find_if(places.begin(), places.end(), [&](auto each) { return each.group == group; });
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
    if (settled) REQUIRE(now.used_blocks == held.size());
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
  std::map<std::uint64_t, int> published_at_;  // for the first time
  std::map<std::uint64_t, int> last_held_;
  sequence offloaded_;
  std::vector<kvcache::detail::lease> leases_;  // on its blocks
  int weights_ = 0;
  std::int64_t lossy_values_ = 1000;
  int operations_since_prepare_ = 0;
};

}  // namespace test
