#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kvcache/manager/detail/block_scores.hpp"
#include "kvcache/manager/detail/reclaim_queue.hpp"
#include "kvcache/manager/detail/retention.hpp"
#include "kvcache/prefix/detail/sibling_order.hpp"

namespace kvcache::detail {

/// One position's blocks, in all the groups that have one keep rule, or the checkpoint at their end. Nothing writes to
/// them, moves them or reclaims them until the lease is released. Here and in a snapshot, a block is named by its
/// frame.
struct lease {
  static constexpr int checkpoint = -1;

  std::int32_t position = 0;
  int kind = 0;                    ///< The first that has the rule, or `checkpoint`.
  std::int64_t time_to_live = 0;   ///< In nanoseconds.
  std::vector<block_id> blocks{};  ///< [group], or [part]
};

/// All that the manager knows of a sequence whose tokens are committed.
struct sequence_snapshot {
  struct kind_snapshot {
    std::int32_t last_query = 0;
    std::vector<saved_entry> entries{};
    std::vector<block_id> blocks{};  ///< [entry][group]
  };

  std::int32_t length = 0;
  sequence_retention retention{};
  std::vector<kind_snapshot> kinds{};
  std::vector<block_id> state{};  ///< [part]. It is empty if the model has no states, or the sequence no tokens.
  selective_reading reading{};
  bool is_encoder = false;
  std::vector<position_range> spans{};  ///< Its bidirectional media, even those that it has yet to reach.

  [[nodiscard]] bool reads_selectively() const noexcept { return retention.selective_from != INT32_MAX; }
};

/// All that the tiers may do to a manager, whatever its policies.
class block_transfers {
 public:
  virtual ~block_transfers() = default;

  [[nodiscard]] virtual std::uint64_t invalidations() const = 0;
  /// How often a call of the manager has found no room.
  [[nodiscard]] virtual std::uint64_t shortages() const = 0;
  [[nodiscard]] virtual std::int64_t available_blocks() const = 0;
  /// How many of a prompt's tokens a hit could cover, if they were all cached.
  [[nodiscard]] virtual std::int32_t reusable(std::size_t tokens, const request_options& options) const = 0;
  /// The last of the prompt's full blocks that is still in the prefix tree, or `no_node`. It does not count as a use.
  [[nodiscard]] virtual node_id last_cached(const prompt_ref& prompt) const = 0;

  /// Leases the prompt's cached full blocks and checkpoints, in order, and an encoder's last block. With `spares_pool`,
  /// blocks that a window has passed are leased only as far as the pool has free ones: pinning more would make it
  /// reclaim blocks that requests need.
  virtual void pin(const prompt_ref& prompt, std::vector<lease>& leases, bool spares_pool) = 0;
  /// How many blocks `allocate` gives the lease.
  [[nodiscard]] virtual int blocks_in(const lease& held) const = 0;
  /// Gives an empty lease new blocks, for which there must be room.
  virtual void allocate(lease& empty) = 0;
  /// Caches leases from `allocate`, which are in order of position and now hold the prompt's keys and values.
  virtual void publish(const prompt_ref& prompt, const media_owner& media, cache_hints hints,
                       std::span<const lease* const> loaded) = 0;
  virtual void release(std::span<const lease> leases) = 0;

  [[nodiscard]] virtual sequence_snapshot snapshot(sequence_id id) const = 0;
  /// Why this manager can never restore the snapshot, or null.
  [[nodiscard]] virtual const char* mismatch(const sequence_snapshot& saved) const = 0;
  /// Starts a sequence like the snapshot, and lists its new blocks there. Empty if there is no room.
  [[nodiscard]] virtual std::optional<sequence_id> restore(sequence_snapshot& saved) = 0;
};

}  // namespace kvcache::detail
