#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "kvcache/manager/detail/block_transfers.hpp"
#include "kvcache/tier/detail/pool_io.hpp"

namespace kvcache::detail {

/// What loading a prefix and storing one have in common: a copy of the prompt, and leases on blocks. Another thread
/// touches those blocks only under `mutex`, and never after the transfer is cancelled, so they can be released as soon
/// as `close` succeeds.
class transfer {
 public:
  transfer(std::shared_ptr<const pool_io> pool, const prompt_ref& asked)
      : io(std::move(pool)),
        media(own(asked.media)),
        salt_(std::get<0>(asked.scope)),
        adapter_(std::get<1>(asked.scope)),
        tokens_(asked.tokens.begin(), asked.tokens.end()),
        may_hit_all_(asked.may_hit_all) {}

  [[nodiscard]] prompt_ref prompt() const noexcept {
    return {{salt_, adapter_},
            tokens_,
            media ? std::span<const media_range>(media->ranges) : std::span<const media_range>(),
            may_hit_all_};
  }

  [[nodiscard]] std::chrono::nanoseconds age() const noexcept { return std::chrono::steady_clock::now() - started_; }

  /// How many blocks of the prompt the stores may have: the full ones, or all of an encoder's, since an engine that
  /// lacks any of those must run the whole encoder.
  [[nodiscard]] std::size_t blocks() const noexcept {
    const auto block_size = static_cast<std::size_t>(io->block_size());
    return may_hit_all_ ? ceil_div(tokens_.size(), block_size) : tokens_.size() / block_size;
  }
  /// The tokens in the prompt's first `count` blocks.
  [[nodiscard]] std::size_t tokens_in(std::size_t count) const noexcept {
    return lesser(count * static_cast<std::size_t>(io->block_size()), tokens_.size());
  }
  [[nodiscard]] position_range tokens_of(const lease& block) const noexcept {
    return {block.position, block.position + prompt().block_at(block.position, io->block_size()).size()};
  }

  /// Of the lease's record. The key of a bidirectional range, or of a block that is not full, needs version 2.
  [[nodiscard]] std::uint32_t version_of(const lease& block) const noexcept {
    const position_range own = tokens_of(block);
    const auto ranges = prompt().media;
    const bool follows_span = std::any_of(ranges.begin(), ranges.end(), [&](const media_range& range) {
      return range.is_bidirectional && range.begin < own.end;
    });
    return follows_span || own.end - own.begin < io->block_size() ? 2 : io->version();
  }

  /// One for each of `blocks()`.
  [[nodiscard]] std::vector<block_digest> prefix_digests() const {
    std::vector<block_digest> digests(blocks());
    block_digest last = scope_digest(io->digest(), prompt().scope);
    for (std::int32_t position = 0; block_digest& digest : digests) {
      digest = last = prefix_digest(last, prompt().block_at(position, io->block_size()));
      position += io->block_size();
    }
    return digests;
  }

  /// Cancels the transfer. False while a block is still being copied, unless it `waits` for that.
  [[nodiscard]] bool close(bool waits = false) {
    is_cancelled = true;
    std::unique_lock lock(mutex, std::defer_lock);
    if (waits) lock.lock();
    return waits || lock.try_lock();
  }

  std::shared_ptr<const pool_io> io;
  media_owner media;
  fence after;
  std::vector<lease> pinned;  ///< What the pool had of the prompt.
  std::atomic<bool> is_cancelled = false;

 protected:
  std::mutex mutex;

 private:
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  std::string salt_;
  std::string adapter_;
  std::vector<token_id> tokens_;
  bool may_hit_all_;
};

}  // namespace kvcache::detail
