#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "kvcache/core/error.hpp"
#include "kvcache/tier/detail/disk_upkeep.hpp"
#include "kvcache/tier/detail/private_file.hpp"
#include "kvcache/tier/detail/threaded_store.hpp"

namespace kvcache {

struct disk_store_config {
  std::filesystem::path folder{};
  std::uint64_t bytes = 0;
};

namespace detail {

/// The blocking implementation of `disk_store`. Each value is one file in `blocks/`, as `block_file` describes. There
/// is no index besides the folder itself, so processes can share it, and a crash leaves nothing to repair.
class disk_medium {
 public:
  using config_type = disk_store_config;
  static constexpr bool is_trusted = false;

  disk_medium(const disk_store_config& config, const closing_flag& closing)
      : folder_(blocks_folder(config)), limit_(config.bytes), closing_(closing) {
    make_folder();
  }

  [[nodiscard]] static std::string name() { return "disk"; }

  void put(std::span<const store_value> values) {
    upkeep_.start_batch();
    for (const store_value& value : values) {
      closing_.require_open();
      const std::uint64_t room = block_file::room_for(value.bytes->size());
      require<store_error>(room <= limit_, "a block of ", room, " bytes is larger than the store");
      if (upkeep_.make_room(value)) write_with_repairs(value, room);
    }
  }

  void get(std::span<const store_key> keys, const store_reader& read) {
    // The next files are opened early, so that the operating system reads them while this one is checked and copied.
    constexpr std::size_t max_ahead = 32;
    std::deque<found_file> ahead;
    for (std::size_t index = 0; index < keys.size(); ++index, ahead.pop_front()) {
      closing_.require_open();
      while (ahead.size() < max_ahead && index + ahead.size() < keys.size()) {
        const found_file& added = ahead.emplace_back(find(keys[index + ahead.size()]));
        if (added.file) added.file.read_ahead(added.bytes);
      }
      const found_file& next = ahead.front();
      if (!next.file) continue;
      if (buffer_.size() < next.bytes) buffer_.resize(next.bytes);
      const std::span<const std::byte> bytes = next.file.read(std::span(buffer_).first(next.bytes), next.path);
      // Restore the access time, which records this file's last use. If reading updated it, a prefix's first blocks
      // would look older than its last, and be evicted first.
      if (next.block.deadline) next.file.set_times(next.block.used, std::nullopt);
      if (!read(index, bytes)) remove_file(next.path);
    }
  }

  void contains(std::span<const store_key> keys, const store_found& found) {
    for (std::size_t index = 0; index < keys.size(); ++index) {
      closing_.require_open();
      const found_file each = find(keys[index]);
      if (!each.file) continue;
      const file_time now = next_use();
      const std::optional<file_time> deadline = each.block.deadline;
      each.file.set_times(now, deadline ? std::max<file_time>(*deadline, now + keys[index].time_to_live) : now);
      found(index);
    }
  }

 private:
  struct found_file {
    open_file file;
    std::filesystem::path path;
    std::size_t bytes = 0;  // how many bytes to read
    block_file block{};
  };

  [[nodiscard]] static std::filesystem::path blocks_folder(const disk_store_config& config) {
    require(!config.folder.empty() && config.bytes > 0, "a disk store needs a folder, and bytes that are not 0");
    return std::filesystem::absolute(config.folder) / "blocks";
  }

  void make_folder() const {
    std::error_code error;
    std::filesystem::create_directories(folder_.parent_path(), error);
    if (error) fail_to("create", folder_.parent_path(), error);
    make_private_folder(folder_);
  }

  /// Returns the timestamp for a use of a file. Timestamps increase even on a coarse clock, so that they order all
  /// uses.
  file_time next_use() noexcept {
    const file_time now = file_time::clock::now();
    const file_time next = last_use_ + std::chrono::microseconds(1);
    const bool was_set_back = next > now + std::chrono::seconds(1);
    return last_use_ = was_set_back ? now : std::max<file_time>(now, next);
  }

  [[nodiscard]] found_file find(const store_key& key) const {
    for (const bool is_timed : {false, true}) {
      std::filesystem::path path = folder_ / block_file::name_of(key.digest, is_timed);
      open_file file = open_file::to_read(path);
      if (!file) continue;
      const file_status status = file.status(path);
      const block_file block = block_file::from(key.digest, is_timed, status);
      if (block.has_expired()) break;
      const auto bytes = static_cast<std::size_t>(
          std::min<std::uint64_t>(status.bytes, detail::greater(key.max_bytes, key.most_bytes)));
      return {std::move(file), std::move(path), bytes, block};
    }
    return {};
  }

  /// Writes a value. If the folder was deleted, this recreates it, and if the disk is full, this evicts files. Retries
  /// are limited: when the disk stays full, another program is filling it, and the store should not evict everything
  /// for that program.
  void write_with_repairs(const store_value& value, std::uint64_t room) {
    constexpr int max_repairs = 16;
    bool is_missing = false;
    for (int repairs = 0; repairs < max_repairs; ++repairs) {
      closing_.require_open();
      try {
        if (is_missing) make_folder();
        write(value);
        return;
      } catch (const file_missing&) {
        is_missing = true;
      } catch (const disk_full&) {
        const disk_upkeep::outcome evicted = upkeep_.evict(room, value.key.may_displace);
        if (evicted == disk_upkeep::outcome::refused) return;
        if (evicted == disk_upkeep::outcome::none_found) upkeep_.request_scan();
      }
    }
    write(value);
  }

  void write(const store_value& value) {
    const bool is_timed = value.key.time_to_live.count() != 0;
    const std::filesystem::path path = folder_ / block_file::name_of(value.key.digest, is_timed);
    new_file file(path, *value.bytes);
    const file_time now = next_use();
    const file_status status{value.bytes->size(), now, now + value.key.time_to_live};
    file.set_times(status.accessed, status.modified);
    if (const std::error_code error = file.finish(false)) {
      if (find(value.key).file) return;  // Windows cannot replace a file that another process is reading
      fail_to("replace", path, error);
    }
    upkeep_.add(block_file::from(value.key.digest, is_timed, status));
  }

  std::filesystem::path folder_;
  std::uint64_t limit_;
  const closing_flag& closing_;
  file_time last_use_{};
  std::vector<std::byte> buffer_;
  disk_upkeep upkeep_{folder_, limit_};
};

}  // namespace detail

/// Keeps blocks as files in a folder, within a number of bytes. Processes of one user may share the folder.
struct disk_store : detail::threaded_store<detail::disk_medium> {
  using threaded_store::threaded_store;
};
static_assert(block_store<disk_store>);

}  // namespace kvcache
