#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/tier/detail/record.hpp"
#include "kvcache/tier/detail/transfer.hpp"
#include "kvcache/tier/tier.hpp"

namespace kvcache::detail {

/// Brings a prefix into the pool. It asks every tier what it has, takes blocks for the longest prefix that they can
/// complete, and reads each from the first tier that has it, or else from the next. With states, that prefix ends at a
/// checkpoint, which is the only one that is read. The thread that drives the cache moves it along; the stores' threads
/// fill the blocks.
class load : public transfer {
  using clock = std::chrono::steady_clock;
  using pause = tier_health::pause;

 public:
  load(std::shared_ptr<const pool_io> pool, const prompt_ref& asked, cache_hints hints, std::size_t tiers)
      : transfer(std::move(pool), asked), hints_(hints), types_(io->record_types()), calls_(tiers) {}

  /// What `advance` works with.
  struct context {
    block_transfers& manager;
    std::span<const tier> tiers;
    std::span<const std::shared_ptr<load>> loads;
    bool may_publish;
  };

  std::weak_ptr<load> itself;  ///< For its callbacks to share.
  std::size_t loaded_tokens = 0;
  bool is_done = false;

  /// False if no store was asked.
  [[nodiscard]] bool start(block_transfers& manager, std::span<const tier> tiers) {
    const std::vector<block_digest> prefixes = prefix_digests();
    items_ = std::vector<item>(prefixes.size() * types_.size());
    list_ends();
    blocks_before_ = pin(manager);

    std::vector<item*> missing;
    for (std::size_t index = 0; index < last_end() * types_.size() && blocks_before_ < last_end(); ++index) {
      item& each = items_[index];
      if (each.is_pinned) continue;
      each.target = {.position = static_cast<std::int32_t>(index / types_.size()) * io->block_size(),
                     .kind = types_[index % types_.size()].kind};
      each.digest = types_[index % types_.size()].digest_after(prefixes[index / types_.size()]);
      missing.push_back(&each);
    }
    std::reverse(missing.begin(), missing.end());  // so that a store drops a prefix's tail before its head
    bool has_asked = false;
    for (std::size_t index = 0; index < tiers.size() && !missing.empty(); ++index) {
      if (!tiers[index].health->may_read()) continue;
      has_asked = true;
      tiers[index].contains(
          keys_of(missing),
          [self = itself.lock(), missing, index](std::size_t found) { missing[found]->holders |= 1U << index; },
          start_call(tiers[index], index));
    }
    return has_asked;
  }

  [[nodiscard]] bool holds_blocks() const noexcept { return is_reading_ || !pinned.empty(); }

  /// True when there is nothing more to wait for.
  [[nodiscard]] bool advance(const context& now, std::chrono::milliseconds timeout,
                             std::chrono::milliseconds longest_load) {
    const std::span<const tier> tiers = now.tiers;
    if (is_cancelled) return true;
    if (age() > longest_load) {
      for (std::size_t index = 0; index < calls_.size(); ++index) {
        if (is_waiting(tiers[index], index, timeout))
          tiers[index].health->report("too slow: a load took over " + std::to_string(longest_load.count()) + " ms",
                                      pause::none);
      }
      return true;
    }
    for (std::size_t index = 0; index < calls_.size(); ++index) {
      if (!is_waiting(tiers[index], index, timeout)) continue;
      // A slower tier's answer is not needed if the faster ones have everything.
      const unsigned faster = (1U << index) - 1;
      if (is_reading_ ||
          longest([&](const item& each) { return each.is_pinned || (each.holders & faster) != 0; }) < last_end())
        return false;
      for (; index < calls_.size(); ++index) calls_[index].is_given_up = true;
    }
    if (!is_reading_ && !begin_reading(now)) return false;
    return !read_missing(tiers);
  }

  /// After `close`.
  void finish(block_transfers& manager, bool publishes) {
    is_done = true;
    leader_ = nullptr;
    try {
      if (publishes) publish(manager);
    } catch (...) {
      release(manager);
      throw;
    }
    release(manager);
  }

 private:
  struct item {
    lease target;
    block_digest digest{};
    bool is_pinned = false;
    unsigned tried = 0;                 // a bit for each tier
    std::atomic<unsigned> holders = 0;  // the same
    std::atomic<bool> has_arrived = false;
  };

  struct call {
    std::atomic<bool> is_pending = false;
    std::atomic<bool> is_given_up = false;
    clock::time_point asked{};
  };

  /// Finds the blocks after which a hit could end. No hit has a prompt's last token, but for an encoder's: without
  /// states it can stop just short of that token, and with them it cannot.
  void list_ends() {
    const prompt_ref asked = prompt();
    for (std::size_t end = 1; end <= blocks(); ++end) {
      const bool has_last_token = !asked.may_hit_all && tokens_in(end) == asked.tokens.size();
      const auto hit = static_cast<std::int32_t>(tokens_in(end) - (has_last_token ? 1 : 0));
      may_end_.push_back(span_around(asked.media, hit) == nullptr &&
                         !(has_last_token && types_.back().is_checkpoint()));
    }
    while (!may_end_.empty() && !may_end_.back()) may_end_.pop_back();
  }
  [[nodiscard]] std::size_t last_end() const noexcept { return may_end_.size(); }

  /// The first block that a query after `end` blocks sees.
  [[nodiscard]] std::size_t first_needed(std::size_t end, std::size_t type) const noexcept {
    return static_cast<std::size_t>(types_[type].keeps.first_needed(static_cast<std::int32_t>(end) * io->block_size()) /
                                    io->block_size());
  }

  /// The most blocks, up to `limit`, after which a query would find all that it sees.
  [[nodiscard]] std::size_t longest(const std::function<bool(const item&)>& is_there,
                                    std::size_t limit = SIZE_MAX) const {
    std::vector<std::size_t> run_starts(types_.size());
    std::size_t best = 0;
    for (std::size_t end = 1; end <= lesser(limit, last_end()); ++end) {
      bool is_whole = may_end_[end - 1];
      for (std::size_t type = 0; type < types_.size(); ++type) {
        if (!is_there(items_[(end - 1) * types_.size() + type])) run_starts[type] = end;
        is_whole = is_whole && run_starts[type] <= lesser(end - 1, first_needed(end, type));
      }
      if (is_whole) best = end;
    }
    return best;
  }

  /// What to read so that the pool can serve `end` blocks. If the prompt ends there, its hit will stop short of its
  /// last token or block, so its windows start a block earlier.
  [[nodiscard]] std::vector<item*> to_read(std::size_t end) {
    const bool ends_prompt = end * static_cast<std::size_t>(io->block_size()) == prompt().tokens.size();
    std::vector<item*> wanted;
    for (std::size_t type = 0; type < types_.size(); ++type) {
      for (std::size_t block = lesser(end - 1, first_needed(ends_prompt ? end - 1 : end, type)); block < end; ++block) {
        item& each = items_[block * types_.size() + type];
        if (each.holders != 0 && !each.is_pinned) wanted.push_back(&each);
      }
    }
    return wanted;
  }

  [[nodiscard]] static bool is_offered(const item& each) noexcept { return each.is_pinned || each.holders != 0; }

  /// Pins what the pool has of the prompt now, and returns how many blocks the pool can serve.
  std::size_t pin(block_transfers& manager) {
    const std::size_t before = pinned.size();
    manager.pin(prompt(), pinned, false);
    manager.release(std::span(pinned).first(before));
    pinned.erase(pinned.begin(), pinned.begin() + static_cast<std::ptrdiff_t>(before));
    for (const lease& held : pinned) {
      for (std::size_t type = 0; type < types_.size(); ++type) {
        if (types_[type].kind == held.kind)
          items_[static_cast<std::size_t>(held.position / io->block_size()) * types_.size() + type].is_pinned = true;
      }
    }
    return longest([](const item& each) { return each.is_pinned; });
  }

  /// False while another load, the *leader*, is reading blocks that this one needs. Once those have arrived they are
  /// published, and this load reads only the rest.
  [[nodiscard]] bool begin_reading(const context& now) {
    if (leader_ && !leader_->is_done && !leader_->items_[awaited_].has_arrived) return false;
    if (std::exchange(leader_, nullptr)) {
      // A store that failed the leader would cost each follower a timeout in turn.
      for (std::size_t index = 0; index < calls_.size(); ++index) {
        if (!now.tiers[index].health->may_read()) calls_[index].is_given_up = true;
      }
    }
    if (longest(is_offered) > blocks_before_ && now.may_publish) {
      pin(now.manager);
      const std::vector<item*> wanted = to_read(longest(is_offered));
      for (const std::shared_ptr<load>& other : now.loads) {
        if (other->is_reading_ && !share(other, wanted, now.manager)) return false;
      }
      take_blocks(now.manager);
    }
    return is_reading_ = true;
  }

  /// False if some of the wanted blocks are still on their way to the other load.
  [[nodiscard]] bool share(const std::shared_ptr<load>& other, std::span<item* const> wanted,
                           block_transfers& manager) {
    std::vector<const lease*> shared;
    for (const item* each : wanted) {
      const auto index = static_cast<std::size_t>(each - items_.data());
      if (index >= other->items_.size()) continue;
      const item& same = other->items_[index];
      if (same.target.blocks.empty() || same.digest != each->digest) continue;
      shared.push_back(&same.target);
      if (same.has_arrived) continue;
      leader_ = other;
      awaited_ = index;
    }
    if (leader_ || shared.empty()) return !leader_;
    std::sort(shared.begin(), shared.end(), std::less<>());  // by position, as they lie in one array
    manager.publish(other->prompt(), other->media, other->hints_, shared);
    pin(manager);
    return true;
  }

  void take_blocks(block_transfers& manager) {
    const std::size_t held = longest([](const item& each) { return each.is_pinned; });
    for (std::size_t end = longest(is_offered); end > held;) {
      const std::vector<item*> items = to_read(end);
      std::int64_t wanted = 0;
      for (const item* each : items) wanted += manager.blocks_in(each->target);
      if (wanted <= manager.available_blocks()) {
        after = io->mark();
        for (item* each : items) manager.allocate(each->target);
        return;
      }
      end = longest(is_offered, held + static_cast<std::size_t>(static_cast<std::int64_t>(end - held) *
                                                                manager.available_blocks() / wanted));
    }
  }

  void publish(block_transfers& manager) {
    const std::size_t end = longest([](const item& each) { return each.is_pinned || each.has_arrived; });
    std::vector<const lease*> loaded;
    for (const item& each : std::span(items_).first(end * types_.size())) {
      if (each.has_arrived) loaded.push_back(&each.target);
    }
    if (!loaded.empty()) manager.publish(prompt(), media, hints_, loaded);
    loaded_tokens = tokens_in(end) - tokens_in(blocks_before_);
  }

  void release(block_transfers& manager) {
    for (auto each = items_.rbegin(); each != items_.rend(); ++each) {
      if (!each->target.blocks.empty()) manager.release({&each->target, 1});
    }
    manager.release(pinned);
  }

  [[nodiscard]] std::vector<store_key> keys_of(std::span<item* const> items) const {
    std::vector<store_key> keys;
    for (const item* each : items)
      keys.push_back(
          {.digest = each->digest, .most_bytes = envelope_bytes + io->record_type_of(each->target.kind).bytes});
    return keys;
  }

  [[nodiscard]] store_done start_call(const tier& asked, std::size_t index) {
    calls_[index].asked = clock::now();
    calls_[index].is_pending = true;
    return [self = itself.lock(), health = asked.health, index](const std::string& error) {
      health->hear();
      health->report(error, pause::all);
      self->calls_[index].is_pending = false;
    };
  }

  [[nodiscard]] bool is_waiting(const tier& asked, std::size_t index, std::chrono::milliseconds timeout) {
    call& made = calls_[index];
    if (!made.is_pending || made.is_given_up) return false;
    if (clock::now() - asked.health->silent_from(made.asked) < timeout) return true;
    made.is_given_up = true;
    asked.health->report_silence(timeout);
    return false;
  }

  /// False if no tier is left to ask.
  bool read_missing(std::span<const tier> tiers) {
    std::vector<std::vector<item*>> wanted(calls_.size());
    for (item& each : items_) {
      if (each.target.blocks.empty() || each.has_arrived) continue;
      for (std::size_t index = 0; index < wanted.size(); ++index) {
        if (((each.holders & ~each.tried) >> index & 1U) == 0 || calls_[index].is_given_up) continue;
        each.tried |= 1U << index;
        wanted[index].push_back(&each);
        break;
      }
    }
    bool has_asked = false;
    for (std::size_t index = 0; index < wanted.size(); ++index) {
      if (wanted[index].empty()) continue;
      has_asked = true;
      const tier& source = tiers[index];
      source.get(
          keys_of(wanted[index]),
          [self = itself.lock(), items = wanted[index], health = source.health, is_trusted = source.is_trusted](
              std::size_t number, std::span<const std::byte> bytes) {
            health->hear();
            return self->is_cancelled || self->receive(*items[number], bytes, is_trusted, *health);
          },
          start_call(source, index));
    }
    return has_asked;
  }

  /// False if the record is damaged.
  bool receive(item& each, std::span<const std::byte> bytes, bool is_trusted, tier_health& health) {
    const record_type& type = io->record_type_of(each.target.kind);
    const auto report = [&](const std::exception& error) {
      health.report(noun_for(type.stored_kind()) + (" " + hex_of(each.digest).substr(0, 16)) + ": " + error.what(),
                    pause::none);
    };
    try {
      const record_view record = read_record(bytes, type.stored_kind(), each.digest, is_trusted);
      require<store_error>(record.payload.size() == type.bytes, "the record has the wrong size");
      require<store_error>(record.version == version_of(each.target), "the record has format version ", record.version,
                           ", but its key is of version ", version_of(each.target));
      const std::scoped_lock lock(mutex);
      if (is_cancelled || each.has_arrived) return true;
      const auto [begin, end] = tokens_of(each.target);
      type.is_checkpoint() ? io->unpack_state(after, record.payload, each.target.blocks)
                           : io->unpack(after, type.first_group, record.payload, each.target.blocks, end - begin);
      each.target.time_to_live = record.time_to_live_ms * 1'000'000;
      each.has_arrived = true;
      health.count(&tier_statistics::loaded_blocks, 1);
    } catch (const newer_format& error) {
      report(error);
      return has_its_checksum(bytes);
    } catch (const store_error& error) {
      report(error);
      return false;
    } catch (const std::exception& error) {
      report(error);
    }
    return true;
  }

  cache_hints hints_;
  std::span<const record_type> types_;
  std::vector<item> items_;        // [block][type]
  std::vector<bool> may_end_;      // [block], up to the last after which a hit could end
  std::vector<call> calls_;        // [tier]
  std::size_t blocks_before_ = 0;  // the blocks that the pool could serve before
  bool is_reading_ = false;
  std::shared_ptr<const load> leader_;  // the load that this one waits for
  std::size_t awaited_ = 0;             // and the last of its items that it needs
};

}  // namespace kvcache::detail
