#pragma once

#include <algorithm>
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
/// any sequence can see must have that sequence's own tags.
template <class Manager>
class naive_model {
 public:
  naive_model(Manager& manager, const kvcache::manager_config& config, kvcache::token_retention retention,
              std::uint32_t seed, std::optional<kvcache::token_budget> budget = {})
      : manager_(manager),
        budget_(budget),
        config_(config),
        retention_(retention),
        random_(seed),
        pool_(config.blocks * static_cast<std::size_t>(config.block_size)),
        words_(static_cast<std::size_t>(manager.table_words())) {}

  void run(int operations) {
    for (int done = 0; done < operations; ++done) {
      CAPTURE(done);
      operate();
      check_sequences(false);
    }
    while (!live_.empty()) release(live_.begin());
    prepare();
    REQUIRE(manager_.statistics().used_blocks == 0);
    REQUIRE(manager_.statistics().cached_tokens > 0);
  }

 private:
  struct sequence {
    kvcache::sequence_id id;
    int salt;
    tokens ids;  // reserved ones included
    std::vector<std::uint64_t> tags;
    int committed;
    int prepared;
    int rewind_floor;  // it can always be truncated to here
    bool has_dropped = false;
    tokens prompt{};
  };
  using iterator = typename std::map<int, sequence>::iterator;

  int below(int limit) { return static_cast<int>(random_() % static_cast<std::uint32_t>(limit)); }
  static std::size_t count(int number) { return static_cast<std::size_t>(number); }
  [[nodiscard]] bool is_lossy(std::size_t position) const {
    return retention_.window != 0 && position >= count(retention_.sinks + retention_.window);
  }

  void operate() {
    ++operations_since_prepare_;
    const int action = below(19);
    if (action < 2 || live_.empty()) return admit();
    if (action < 6) return prepare();
    const auto chosen = std::next(live_.begin(), below(static_cast<int>(live_.size())));
    if (action < 9) return reserve(chosen->second);
    if (action < 12) return commit(chosen->second);
    if (action < 13) return fork(chosen->second);
    if (action < 14) return truncate(chosen->second);
    if (action < 16) return release(chosen);
    if (action < 17) return reserve_several();
    catch_up(chosen->second);
  }

  [[nodiscard]] std::size_t available() const {
    return manager_.statistics().free_blocks + manager_.statistics().idle_blocks;
  }

  void extend(sequence& target, kvcache::token_id token) {
    // No other request may ever be given a lossy value, so each gets a tag of its own.
    const std::uint64_t before = target.tags.empty() ? count(target.salt) : target.tags.back();
    target.tags.push_back(mix(mix(before, 0), is_lossy(target.ids.size()) ? ++lossy_values_ : token));
    target.ids.push_back(token);
  }

  /// A refusal must be needed, going by a generous bound, and must change nothing.
  void check_refusal(const kvcache::cache_statistics& before, int new_tokens) {
    REQUIRE(manager_.statistics() == before);
    const int most_blocks = (new_tokens / config_.block_size + 2) * manager_.groups().size();
    REQUIRE(before.free_blocks + before.idle_blocks < count(most_blocks));
  }

  /// It may be less while copies are due, since a copy of a copy shares the first one's source.
  void check_taken(const kvcache::cache_statistics& before, std::size_t promised) {
    const kvcache::cache_statistics now = manager_.statistics();
    REQUIRE(now.used_blocks <= before.used_blocks + promised);
    if (operations_since_prepare_ == 1) REQUIRE(now.used_blocks == before.used_blocks + promised);
  }

  void admit() {
    sequence fresh{.id = {}, .salt = below(2), .ids = {}, .tags = {}, .committed = 0, .prepared = 0, .rewind_floor = 0};
    if (!history_.empty() && below(4) > 0) {
      const tokens& old = history_[count(below(static_cast<int>(history_.size())))];
      for (int i = 0, kept = std::max(0, static_cast<int>(old.size()) - below(6)); i < std::min(kept, 40); ++i)
        extend(fresh, old[count(i)]);
    }
    for (int extra = below(10); extra > 0; --extra) extend(fresh, below(3));

    const kvcache::request_options options{
        .salt = fresh.salt == 0 ? "" : "b",
        .time_to_live = std::chrono::hours(below(2)),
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
  }

  /// A hit never exceeds what was committed. Until something is reclaimed, it covers what was published.
  void check_hit(const sequence& asked, std::size_t hit) {
    const auto known = [&](const std::set<std::uint64_t>& tags) {
      std::size_t length = 0;
      while (length + 1 < asked.tags.size() && !is_lossy(length + 1) && tags.contains(asked.tags[length])) ++length;
      return length;
    };
    REQUIRE(hit <= known(committed_));
    if (manager_.statistics().reclaimed_blocks == 0) REQUIRE(hit >= known(published_));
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
    if (retention_.window == 0 && config_.model.windows.empty()) check_taken(before, needed);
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
    if (std::mismatch(target.ids.begin(), target.ids.end(), target.prompt.begin(), target.prompt.end()).first !=
        target.ids.end())
      return;
    const std::size_t length = manager_.catch_up(target.id, target.prompt);
    REQUIRE(length >= target.ids.size());
    if (length == target.ids.size()) return;
    REQUIRE(length < target.prompt.size());
    while (target.ids.size() < length) extend(target, target.prompt[target.ids.size()]);
    REQUIRE(committed_.contains(target.tags.back()));
    target.committed = target.prepared = target.rewind_floor = static_cast<int>(length);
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
    target.committed += added;
    target.has_dropped = target.has_dropped || manager_.statistics().dropped_blocks > dropped;
    for (int group = 0; budget_ && group < manager_.groups().size(); ++group) {
      const int next = target.committed / config_.block_size * config_.block_size;
      REQUIRE(kvcache::find_entry(manager_.table(group), target.id.index, next, config_.block_size) <
              budget_->tokens / config_.block_size);
    }
    target.rewind_floor = std::max(target.rewind_floor, target.committed - config_.limits.rewind);
    committed_.insert(target.tags.begin(), target.tags.begin() + target.committed);
    const int full = target.committed / config_.block_size * config_.block_size;
    // With retention, a sequence that was ever lossy has stopped publishing.
    if (retention_.window == 0 && !budget_) published_.insert(target.tags.begin(), target.tags.begin() + full);
    history_.emplace_back(target.ids.begin(), target.ids.begin() + target.committed);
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
    const int length = std::max(0, static_cast<int>(target.ids.size()) - below(12));
    const kvcache::cache_statistics before = manager_.statistics();
    const auto min_length = static_cast<int>(manager_.min_length(target.id));
    REQUIRE(min_length <= target.rewind_floor);
    try {
      manager_.truncate(target.id, count(length));
      if (config_.block_size > 1) REQUIRE(length != min_length - 1);
    } catch (const kvcache::usage_error&) {
      REQUIRE(length < min_length);
      REQUIRE(length < target.rewind_floor);
      REQUIRE((retention_.window != 0 || !config_.model.windows.empty()));
      REQUIRE(manager_.statistics() == before);
      return;
    }
    target.ids.resize(count(length));
    target.tags.resize(count(length));
    target.committed = std::min(target.committed, length);
    target.prepared = std::min(target.prepared, length);
    target.rewind_floor = std::min(target.rewind_floor, length);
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
    for (const kvcache::layer_place& place : manager_.groups().places()) {
      if (place.index != 0) continue;
      const auto table = tables.of_group(place.group);
      std::vector<std::ptrdiff_t> slots(target.ids.size() + count(config_.block_size), -1);
      for (int index = 0; index < table.size(target.id.index); ++index) {
        const kvcache::table_entry entry = table.entry(target.id.index, index);
        for (int offset = 0; offset < config_.block_size; ++offset)
          slots.at(count(entry.first_position + offset)) = first_slot(entry.block) + offset;
      }
      for (const int position : seen_by(target.committed, place.window, retention_.sinks, retention_.window)) {
        const bool may_be_dropped = budget_ && target.has_dropped && position >= budget_->sinks &&
                                    position <= target.committed - budget_->recent;
        if (position < target.committed && !(may_be_dropped && slots[count(position)] < 0))
          visit(place.group, position, slots[count(position)]);
      }
      for (int position = target.committed; position < std::ssize(target.ids); ++position)
        visit(place.group, position, slots[count(position)]);
    }
  }

  /// Until copies are `settled`, their sources are in use too.
  void check_sequences(bool settled) const {
    std::set<kvcache::block_id> held;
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

  Manager& manager_;
  std::optional<kvcache::token_budget> budget_;
  kvcache::manager_config config_;
  kvcache::token_retention retention_;
  std::mt19937 random_;
  std::vector<std::uint64_t> pool_;
  std::vector<std::int32_t> words_;
  std::map<int, sequence> live_;
  std::vector<tokens> history_;
  std::set<std::uint64_t> committed_;
  std::set<std::uint64_t> published_;
  std::int64_t lossy_values_ = 1000;
  int operations_since_prepare_ = 0;
};

}  // namespace test
