#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <queue>
#include <string>
#include <utility>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/tier/detail/file_status.hpp"

namespace kvcache::detail {

/// Describes the file of one stored value. Normally it is named `<digest>.kv`, and its modification time records its
/// last use. A value with a time to live is named `<digest>.kvt`: its modification time is then its deadline, and its
/// access time is its last use.
struct block_file {
  block_digest digest{};
  std::uint64_t room = 0;  ///< The disk space that the file takes, in bytes. Never 0.
  file_time used{};
  std::optional<file_time> deadline{};

  [[nodiscard]] static std::uint64_t room_for(std::uint64_t bytes) noexcept {
    return round_up(bytes == 0 ? 1 : bytes, 4096);
  }
  [[nodiscard]] static std::string name_of(const block_digest& digest, bool is_timed) {
    return hex_of(digest) + (is_timed ? ".kvt" : ".kv");
  }
  [[nodiscard]] static block_file from(const block_digest& digest, bool is_timed, const file_status& status) noexcept {
    if (is_timed) return {digest, room_for(status.bytes), status.accessed, status.modified};
    return {digest, room_for(status.bytes), status.modified};
  }

  [[nodiscard]] bool has_expired() const noexcept { return deadline && *deadline <= file_time::clock::now(); }
};

/// The block files as they were last seen, ordered both by last use and by deadline.
class file_catalog {
 public:
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] std::uint64_t room() const noexcept { return room_; }

  void add(const block_file& file) {
    files_.push_back(file);
    by_use_.emplace(file.used, files_.size() - 1);
    if (file.deadline) by_deadline_.emplace(*file.deadline, files_.size() - 1);
    room_ += file.room;
    ++size_;
  }

  [[nodiscard]] std::optional<block_file> take_expired() { return take(by_deadline_, file_time::clock::now()); }
  [[nodiscard]] std::optional<block_file> take_oldest() { return take(by_use_, std::nullopt); }

 private:
  using place = std::pair<file_time, std::size_t>;
  using order = std::priority_queue<place, std::vector<place>, std::greater<>>;

  /// Removes the first file of the queue `from`, unless its time is after `until`. The file's entry stays in the other
  /// queue, where `room == 0` marks it as removed.
  std::optional<block_file> take(order& from, std::optional<file_time> until) {
    while (!from.empty() && (!until || from.top().first <= *until)) {
      block_file& file = files_[from.top().second];
      from.pop();
      if (file.room == 0) continue;
      room_ -= file.room;
      --size_;
      return std::exchange(file, {});
    }
    return std::nullopt;
  }

  std::vector<block_file> files_;
  order by_use_;
  order by_deadline_;
  std::size_t size_ = 0;
  std::uint64_t room_ = 0;
};

}  // namespace kvcache::detail
