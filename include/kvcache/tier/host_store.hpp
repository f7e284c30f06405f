#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/error.hpp"
#include "kvcache/cpu/detail/page_buffer.hpp"
#include "kvcache/tier/detail/threaded_store.hpp"

namespace kvcache {

struct host_store_config {
  std::size_t bytes = 0;
  /// Optional memory of size `bytes` to use, for example from `pinned_bytes`. If it is null, the store allocates its
  /// own.
  std::shared_ptr<std::byte> memory{};
};

namespace detail {

/// The blocking implementation of `host_store`. It divides one arena into pages, keeps each value as a list of pages,
/// and evicts the least recently used value. The page size is that of the first value stored, so a value is usually one
/// page. Values differ in size only if some are checkpoints, or a model has more layers with one window than with
/// another.
class host_medium {
  using clock = std::chrono::steady_clock;

 public:
  using config_type = host_store_config;
  static constexpr bool is_trusted = true;

  host_medium(host_store_config config, const closing_flag& closing) : config_(std::move(config)), closing_(closing) {
    require(config_.bytes > 0, "a host store's bytes must not be 0");
    if (!config_.memory) owned_ = page_buffer(config_.bytes);
  }

  [[nodiscard]] static std::string name() { return "host"; }

  void put(std::span<const store_value> values) {
    for (const auto& [key, bytes] : values) {
      closing_.require_open();
      if (page_bytes_ == 0 && bytes->size() <= config_.bytes) cut_pages(bytes->size());
      const std::size_t pages = page_bytes_ == 0 ? SIZE_MAX : ceil_div(bytes->size(), page_bytes_);
      require<store_error>(pages <= all_pages_, "a block of ", bytes->size(), " bytes is larger than the store");
      if (const auto old = index_.find(key.digest); old != index_.end()) drop(old->second);
      if (!make_room(pages, key.may_displace)) continue;

      std::optional<clock::time_point> deadline;
      if (key.time_to_live.count() != 0)
        by_deadline_.emplace(deadline.emplace(clock::now() + key.time_to_live), key.digest);
      by_use_.push_back(
          {key.digest, bytes->size(), deadline, {free_.end() - static_cast<std::ptrdiff_t>(pages), free_.end()}});
      free_.resize(free_.size() - pages);
      index_[key.digest] = std::prev(by_use_.end());
      for (std::size_t done = 0; std::byte* page : by_use_.back().pages) {
        std::memcpy(page, bytes->data() + done, lesser(page_bytes_, bytes->size() - done));
        done += page_bytes_;
      }
    }
  }

  void get(std::span<const store_key> keys, const store_reader& read) {
    for (std::size_t index = 0; index < keys.size(); ++index) {
      closing_.require_open();
      const auto found = find(keys[index]);
      if (found != by_use_.end() && !read(index, bytes_of(*found))) drop(found);
    }
  }

  void contains(std::span<const store_key> keys, const store_found& found) {
    for (std::size_t index = 0; index < keys.size(); ++index) {
      const auto held = find(keys[index]);
      if (held == by_use_.end()) continue;
      if (auto& deadline = held->deadline) {
        by_deadline_.erase({*deadline, held->digest});
        deadline = std::max<clock::time_point>(*deadline, clock::now() + keys[index].time_to_live);
        by_deadline_.emplace(*deadline, held->digest);
      }
      by_use_.splice(by_use_.end(), by_use_, held);
      found(index);
    }
  }

 private:
  struct value {
    block_digest digest;
    std::size_t bytes;
    std::optional<clock::time_point> deadline;
    std::vector<std::byte*> pages;
  };
  using place = std::list<value>::iterator;

  void cut_pages(std::size_t bytes) {
    page_bytes_ = lesser(config_.bytes, round_up(std::max<std::size_t>(1, bytes), 64));
    all_pages_ = config_.bytes / page_bytes_;
    std::byte* const memory = config_.memory ? config_.memory.get() : owned_.data();
    for (std::size_t page = all_pages_; page-- > 0;) free_.push_back(memory + page * page_bytes_);
  }

  /// Evicts until `pages` pages are free, expired values first. Returns false if `may_displace` forbids an eviction.
  [[nodiscard]] bool make_room(std::size_t pages, const store_veto& may_displace) {
    while (free_.size() < pages) {
      if (!by_deadline_.empty() && by_deadline_.begin()->first <= clock::now()) {
        drop(index_.at(by_deadline_.begin()->second));
      } else if (!may_displace || may_displace(by_use_.front().digest)) {
        drop(by_use_.begin());
      } else {
        return false;
      }
    }
    return true;
  }

  [[nodiscard]] place find(const store_key& key) {
    const auto found = index_.find(key.digest);
    if (found == index_.end()) return by_use_.end();
    const auto& deadline = found->second->deadline;
    return deadline && *deadline <= clock::now() ? by_use_.end() : found->second;
  }

  [[nodiscard]] std::span<const std::byte> bytes_of(const value& held) {
    if (held.pages.size() == 1) return {held.pages[0], held.bytes};
    joined_.clear();
    for (const std::byte* page : held.pages)
      joined_.insert(joined_.end(), page, page + lesser(page_bytes_, held.bytes - joined_.size()));
    return joined_;
  }

  void drop(place held) {
    free_.insert(free_.end(), held->pages.begin(), held->pages.end());
    if (const auto& deadline = held->deadline) by_deadline_.erase({*deadline, held->digest});
    index_.erase(held->digest);
    by_use_.erase(held);
  }

  host_store_config config_;
  const closing_flag& closing_;
  page_buffer owned_;
  std::size_t page_bytes_ = 0;
  std::size_t all_pages_ = 0;
  std::vector<std::byte*> free_;
  std::list<value> by_use_;
  std::map<block_digest, place> index_;
  std::set<std::pair<clock::time_point, block_digest>> by_deadline_;
  std::vector<std::byte> joined_;
};

}  // namespace detail

/// Keeps blocks in host memory, within a number of bytes.
struct host_store : detail::threaded_store<detail::host_medium> {
  using threaded_store::threaded_store;
};
static_assert(block_store<host_store>);

}  // namespace kvcache
